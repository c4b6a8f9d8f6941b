#pragma once

#include "device/tensor.h"

// Tiny ops on indices and counts. They are row ops like those of residual.h.
namespace cinch::device {

// From the tokens' rows in a cache of `capacity` rows per sequence to those in one with a ring for each.
struct RingRows {
  Tensor to, from;  // [T, 1] i32
  int64_t capacity = 0;
  int64_t ring = 0;
};

// bias_e += rate * sign(mean(loads) - loads_e), unless the norm is not finite, as in an Update.
struct BalanceExperts {
  Tensor bias;          // [1, N] f32: of the experts from `first` on
  Tensor loads;         // [1, E] f32: whole numbers
  Tensor squared_norm;  // [1, 1] f32
  int64_t first = 0;
  float rate = 0;
};

}  // namespace cinch::device
