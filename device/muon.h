#pragma once

#include <algorithm>
#include <cstdint>

#include "device/tensor.h"

// Muon's iteration, and what it costs on each back end. With X of m <= n rows, or else its transpose:
//   X /= max(|X|, kLeastNorm), and then kIterations times: A = X X', X = (a + b A + c A A) X.
namespace cinch::device::muon {

inline constexpr int kIterations = 5;
inline constexpr float kA = 3.4445F, kB = -4.7750F, kC = 2.0315F;
inline constexpr float kLeastNorm = 1e-7F;

// The CPU computes the diagonal blocks of a symmetric matmul in full, once they are this small.
inline constexpr int64_t kDiagonalBlock = 64;
// A GPU pads both sides with zeros, to the 16 bytes that tensor cores need.
inline constexpr int64_t kGpuMultiple = 8;

inline double flops(int64_t rows, int64_t cols, bool on_gpu) {
  const auto m = static_cast<double>(std::min(rows, cols));
  const auto n = static_cast<double>(std::max(rows, cols));
  if (on_gpu) return kIterations * m * m * (4 * n + 2 * m);
  return 6 * m * m * n + m * (m + std::min<double>(m, kDiagonalBlock)) * (3 * n + 11 * m);
}

// For one matrix. The CPU keeps a second X and three squares; a GPU keeps two of each, in `dtype`, and a norm.
inline int64_t scratch_bytes(int64_t rows, int64_t cols, bool on_gpu, DType dtype) {
  const int64_t m = round_up(std::min(rows, cols), on_gpu ? kGpuMultiple : 1);
  const int64_t n = round_up(std::max(rows, cols), on_gpu ? kGpuMultiple : 1);
  const int64_t matrix = aligned_values(m * n) * size_of(dtype);
  const int64_t square = aligned_values(m * m) * size_of(dtype);
  return on_gpu ? 2 * matrix + 2 * square + kAlignment : matrix + 3 * square;
}

}  // namespace cinch::device::muon
