#pragma once

#include <vector>

#include "parallel/plan/costs.h"
#include "parallel/plan/request.h"

namespace cinch::parallel {

// A layout with every choice made, and what it is expected to do.
struct Candidate {
  Layout layout;
  double seconds = 0;  // The search's estimate, until it is simulated.
  double bubble = 0;
  double bytes = 0;  // On the fullest rank.
  bool fits = true;
  bool is_simulated = false;

  bool is_data_parallel() const {
    return layout.ranks_per_replica() == 1 && layout.expert == 1 && layout.shard_weights == 1 && layout.shard_optimizer;
  }
};

// Lower is better. It ranks all that fit ahead of the rest.
double score(const Candidate& candidate);

// By its estimates, the best layout that the request allows, and then a few that differ most from it. Those that fit
// come first, and of two that are within the model's error, the simpler. The effort is bounded by a count, never by a
// clock, so the same input gives the same result.
std::vector<Candidate> search(const Request& request, const Workload& work);

}  // namespace cinch::parallel
