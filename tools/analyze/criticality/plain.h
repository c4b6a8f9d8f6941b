#pragma once

#include <cmath>
#include <optional>

#include "model/scaling/critical_point.h"
#include "tools/analyze/criticality/stack.h"

namespace cinch::tools::criticality {

// What the theory recommends for a plain MLP. NaN where it says nothing.
struct PlainAdvice {
  std::optional<model::CriticalPoint> critical;  // At the model's skip.
  double nu = NAN;                               // Likewise.
  double best_ratio = NAN;                       // r*, to compare with the sum of one over the widths.
  double best_skip = NAN;                        // The gamma that makes that sum the best, or zero if it is below.
};

PlainAdvice advise(const Stack& stack);

}  // namespace cinch::tools::criticality
