#pragma once

#include <cstddef>
#include <cstdint>

#include "core/box.h"
#include "core/error.h"

namespace cinch::device {

enum class DType { F32, I32 };

inline constexpr int64_t size_of(DType /*dtype*/) { return 4; }

// Buffers start on this boundary, which cuBLASLt's heuristics assume.
inline constexpr int64_t kAlignment = 256;
inline constexpr int64_t kF32Bytes = size_of(DType::F32);

// A count of f32 values, rounded up so that what follows them is aligned.
inline int64_t aligned_values(int64_t values) { return round_up(values, kAlignment / kF32Bytes); }

// A row-major view of device memory, which the host never dereferences. It owns nothing.
struct Tensor {
  std::byte* data = nullptr;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;  // Elements from one row to the next.
  DType dtype = DType::F32;

  static Tensor packed(std::byte* data, int64_t rows, int64_t cols, DType dtype = DType::F32) {
    return {data, rows, cols, cols, dtype};
  }

  int64_t size() const { return rows * cols; }
  bool is_packed() const { return stride == cols || rows <= 1; }
  bool same_shape(const Tensor& other) const { return rows == other.rows && cols == other.cols; }

  Tensor view(const Box& box) const {
    ensure(Box{{0, rows}, {0, cols}}.contains(box), "a view lies within its tensor");
    return {data + (box.rows.begin * stride + box.cols.begin) * size_of(dtype), box.rows.size(), box.cols.size(),
            stride, dtype};
  }
  Tensor row_range(Range range) const { return view({range, {0, cols}}); }
  Tensor col_range(Range range) const { return view({{0, rows}, range}); }
};

}  // namespace cinch::device
