#pragma once

#include <vector>

#include "model/unit.h"

namespace cinch::parallel {

// Computes a constant table on the host, and puts it in its place. Any other table is left as it is.
inline void upload_table(device::Stream& stream, const model::Table& table, const device::Tensor& place) {
  if (!table.value) return;
  std::vector<float> values(table.rows * table.cols);
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = table.value(i / table.cols, i % table.cols);
  stream.upload(place, values.data());
}

}  // namespace cinch::parallel
