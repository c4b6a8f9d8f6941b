#pragma once

#include "device/tensor.h"

// The RMSNorm of queries and keys, with RoPE in the same pass. They are row ops like those of residual.h.
namespace cinch::device {

// In place, x = RoPE(normed * weight), where normed = x * rstd. The norm is of each head. With `sums` it is of all
// queries and of all keys of a tensor group, and takes two calls, with a sum of `sums` over the group between them.
struct QkNorm {
  Tensor x;                          // [T, (H + G) C]
  Tensor normed;                     // Likewise.
  Tensor rstd;                       // [T, H + G] f32
  Tensor q_weight, k_weight;         // [1, C], or with `sums` [1, H C] and [1, G C]
  Tensor sums;                       // [T, 2] f32, or empty
  Tensor angles, positions;          // As in Rope. Without angles nothing rotates.
  int64_t size = 0;                  // C
  int64_t queries = 0;               // H
  int64_t q_count = 0, k_count = 0;  // The values that a norm covers.
  // Otherwise the rank before has that head too, and it is that rank which counts it in a mean.
  bool owns_first_key = true;
  bool only_sums = false;  // The first of the two calls.
  float eps = 0;
};

// `forward.x` is the gradient, and is rewritten in place. Of a key head that several ranks hold, each has a term.
struct QkNormBackward {
  QkNorm forward;
  Tensor dq_weight, dk_weight;  // +=
};

}  // namespace cinch::device
