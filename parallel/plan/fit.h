#pragma once

#include <span>

#include "parallel/plan/machine.h"

namespace cinch::parallel {

struct Timing {
  Work work;
  double seconds = 0;
};

// The seconds per call, FLOP and byte that explain the timings best. None is negative, and the total is exact.
Work fit_seconds(std::span<const Timing> timings);

}  // namespace cinch::parallel
