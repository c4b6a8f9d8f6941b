#pragma once

#include <set>
#include <span>
#include <string>
#include <vector>

#include "parallel/plan/plan.h"

namespace cinch::train {

// Finds ranks that are much slower at their own work than the others, given what the plan expects of each.
class Stragglers {
 public:
  // From each rank's seconds in passes, without its waits, in one step. It names a rank once for each slow spell.
  std::vector<std::pair<int, double>> newly_slow(const parallel::Plan& plan, std::span<const double> busy);

 private:
  std::set<int> slow_;
};

}  // namespace cinch::train
