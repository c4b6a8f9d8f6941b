#pragma once

#include "device/tensor.h"

namespace cinch::device {

// On a CPU, a matmul with transpose_b and at most so many rows gives each row the same bits, whatever the others are.
inline constexpr int64_t kFewRows = 32;

// out [M, N] = (or +=) scale * a [M, K] * b [K, N], each operand optionally stored transposed. `out` has the type of
// the operands, or is f32.
struct Matmul {
  Tensor out, a, b;
  bool transpose_a = false;
  bool transpose_b = false;
  float scale = 1;
  bool accumulate = false;

  // The same form on other tensors.
  Matmul on(Tensor result, Tensor left, Tensor right) const {
    return {result, left, right, transpose_a, transpose_b, scale, accumulate};
  }
};

}  // namespace cinch::device
