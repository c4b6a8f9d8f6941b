#pragma once

#include <vector>

#include "parallel/plan/timetable.h"

namespace cinch::parallel {

// A level for each stage of layers, and what that should do to an arrangement if its cuts stayed.
struct Recomputation {
  std::vector<model::Recompute> levels;
  double slowdown = 1;  // Of all passes together.
  double fullness = 1;  // Over 1 where it still does not fit.
};

// What to try next where pipeline ranks exceed their memory by so many bytes. Nothing, if those all recompute in full.
std::vector<Recomputation> more_recomputation(const Arrangement& arrangement, const Timetable& timetable,
                                              const std::vector<double>& excess, CostCache& costs);

}  // namespace cinch::parallel
