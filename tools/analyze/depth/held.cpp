#include "tools/analyze/depth/held.h"

#include <vector>

namespace cinch::tools::depth {

Held hold(device::Backend& backend, int64_t rows, int64_t cols, int64_t stride, device::DType dtype,
          const char* purpose) {
  device::Memory memory = backend.allocate(rows * stride * device::size_of(dtype), purpose);
  const device::Tensor whole{memory.get(), rows, cols, stride, dtype};
  return {std::move(memory), whole};
}

device::Tensor Tables::get(device::Backend& backend, const model::Table& declared) {
  Held& held = held_[declared.name];
  if (held.memory) return held.tensor;
  held = hold(backend, declared.rows, declared.cols, declared.cols, declared.dtype, "a table");
  std::vector<float> values(held.tensor.size());
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = declared.value(i / declared.cols, i % declared.cols);
  backend.stream().upload(held.tensor, values.data());
  return held.tensor;
}

}  // namespace cinch::tools::depth
