#pragma once

#include <vector>

#include "model/unit.h"

namespace cinch::parallel {

// Computes a constant table on the host, and puts it in its place. Any other table is left as it is.
inline void upload_table(device::Stream& stream, const model::Table& table, const device::Tensor& place) {
  if (!table.value) return;
  const auto upload = [&]<typename T>(T) {
    std::vector<T> values(table.rows * table.cols);
    for (int64_t i = 0; i < std::ssize(values); ++i)
      values[i] = static_cast<T>(table.value(i / table.cols, i % table.cols));
    stream.upload(place, values.data());
  };
  table.dtype == device::DType::I32 ? upload(int32_t{}) : upload(float{});
}

}  // namespace cinch::parallel
