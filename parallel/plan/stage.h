#pragma once

#include <cstdint>
#include <vector>

#include "core/box.h"
#include "model/unit.h"

namespace cinch::parallel {

// A run of units on one tensor group.
struct Stage {
  Range positions;                               // Of its units, in half layers.
  Range places;                                  // Its ranks, counted within a replica.
  int64_t flops = 0;                             // Forward, per token, of all its ranks together.
  std::vector<std::vector<model::Unit>> shares;  // Its units, as each of its ranks runs them.

  double load() const { return static_cast<double>(flops) / static_cast<double>(places.size()); }
};

}  // namespace cinch::parallel
