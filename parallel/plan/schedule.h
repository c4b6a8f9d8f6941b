#pragma once

#include <cstdint>
#include <vector>

#include "parallel/plan/routes.h"
#include "parallel/plan/stage.h"

namespace cinch::parallel {

enum Direction { kForward, kBackward };

// One entry of a step: a stage's pass over a micro-batch, or a route's transfer of one, which both ends share.
struct Event {
  enum class Kind { Transfer, Pass };

  Kind kind = Kind::Pass;
  int index = 0;  // Of the route, or of the stage.
  Direction direction = kForward;
  int micro = 0;
  int64_t time = 0;  // Its simulated start.
};

// A replica's step under 1F1B, as one sequence in which every entry follows all that it depends on. Each rank runs its
// entries in this order, so the earliest unfinished one can always run, even if every call blocks. The simulated times
// only choose among such sequences: wrong ones cost time, and never hang.
std::vector<Event> one_f_one_b(const std::vector<Stage>& stages, const std::vector<Route>& routes, int micro_batches);

}  // namespace cinch::parallel
