#pragma once

#include <cstdint>

#include "device/stream.h"

namespace cinch::device::cpu {

inline constexpr int64_t kQueryTile = 32;
inline constexpr int64_t kKeyTile = 96;
// The widest vector of any instruction set, in floats. Scratch is sized for it.
inline constexpr int64_t kWidestVector = 16;

// One thread's piece of attention: every `parts`th query tile of one head in one sequence.
struct AttentionJob {
  Tensor q, k, v, out;      // [S, C]. k and v may have earlier rows too.
  Tensor log_sums;          // [S, 1]
  Tensor positions;         // [S, 1] i32, or empty
  Tensor dq, dout;          // [S, C], in backward
  Tensor later_k, later_v;  // The rows that follow k and v, where a ring wraps around.
  int64_t window = 0;
  float scale = 1;
  int64_t part = 0;
  int64_t parts = 1;
  float* scratch = nullptr;        // The thread's own.
  float* key_gradients = nullptr;  // In backward: the job's part of dk, then of dv, each [S, C padded to the vector].
};

}  // namespace cinch::device::cpu
