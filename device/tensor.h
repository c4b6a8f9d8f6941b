#pragma once

#include <cstddef>
#include <cstdint>

#include "core/box.h"
#include "core/ensure.h"

namespace cinch::device {

enum class DType { F32, BF16, I32 };

inline constexpr int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::BF16:
      return 2;
    case DType::F32:
    case DType::I32:
      break;
  }
  return 4;
}
// As `train.precision` names it.
inline const char* precision_name(DType dtype) {
  switch (dtype) {
    case DType::BF16:
      return "bf16";
    case DType::I32:
      return "i32";
    case DType::F32:
      break;
  }
  return "fp32";
}

// Buffers start on this boundary, which cuBLASLt's heuristics assume.
inline constexpr int64_t kAlignment = 256;
inline constexpr int64_t kF32Bytes = size_of(DType::F32);

// A count of values, rounded up so that what follows them is aligned in any type.
inline int64_t aligned_values(int64_t values) { return round_up(values, kAlignment / size_of(DType::BF16)); }

// On a CPU, rows that lie a power of two apart compete for the same cache sets, which halves the speed of a transposed
// matmul; an odd number of cache lines spreads them over all sets. A GPU needs rows on 16 bytes, and likes 128.
inline int64_t padded_stride(int64_t cols, DType dtype, bool on_gpu = false) {
  const int64_t line = 64 / size_of(dtype);
  if (on_gpu) return round_up(cols, cols < 512 ? 8 : 64);
  return cols < 4 * line ? cols : (ceil_div(cols, line) | 1) * line;
}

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
  int64_t bytes() const { return size() * size_of(dtype); }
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

// A packed tensor that goes to, or comes from, a rank of a group, which may be this one.
struct AllToAllPart {
  int peer = 0;  // Its index in the group.
  Tensor tensor;
  bool outgoing = false;
};

}  // namespace cinch::device
