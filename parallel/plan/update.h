#pragma once

#include <array>

#include "parallel/plan/program.h"

namespace cinch::parallel {

// What a rank's host has to say in a step. A flag is 0 or 1, so its sum counts the ranks that raise it.
struct Votes {
  float has_failed = 0;
  float wants_to_stop = 0;
  float wants_to_save = 0;
  float is_saving = 0;
  float has_grown = 0;  // Beyond the peak of memory that the ranks last agreed on.
  float lacks_next_batch = 0;
  std::array<float, 4> next_targets{};  // In base 256, so that each digit's sum is exact.
};

// All that the ranks agree on in a step, by one all-reduce on their devices, which the gradient's norm needs anyway.
struct Agreement {
  float squared_norm = 0;  // Not finite if the step is abandoned, so that no rank's update changes anything.
  float loss = 0;          // Summed over the targets.
  float has_abandoned = 0;
  Votes votes;
};
static_assert(sizeof(Agreement) <= kRouterSumsOffset);

// From the summed gradients, and the host's part of the Agreement, to the owners' new weights. Its memory is not
// mapped.
Program update_program(const Plan& plan, int rank, const Shares& shares);

}  // namespace cinch::parallel
