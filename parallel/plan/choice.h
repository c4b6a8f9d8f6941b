#pragma once

#include <vector>

#include "parallel/plan/plan.h"
#include "parallel/plan/request.h"

namespace cinch::parallel {

// A layout with every choice made, and what it is expected to do.
struct Candidate {
  Layout layout;
  double seconds = 0;  // The search's estimate, until it is simulated.
  double bubble = 0;
  double bytes = 0;     // On the fullest rank.
  double fullness = 0;  // The largest share that it takes of a rank's memory.
  bool fits = true;
  bool is_simulated = false;

  bool is_data_parallel() const {
    return layout.ranks_per_replica() == 1 && layout.lockstep() == 1 && layout.shard_weights == 1 &&
           layout.shard_optimizer;
  }
};

// The plan that the search found best, and its rivals.
struct Choice {
  Plan plan;
  std::vector<Candidate> candidates;  // The plan's own first.
  std::vector<int64_t> rank_bytes;    // Empty unless the choice needed them.
};

// It keeps to the limit on memory by the exact count, if any layout does.
Choice choose_plan(const Request& request, const Workload& work);

// For showing them: adds plain data parallelism if the ranks can share the batch, and simulates all.
void complete_rivals(const Request& request, Choice& choice);

// Per rank, all that cinch itself allocates on the device.
std::vector<int64_t> rank_bytes(const Plan& plan);

}  // namespace cinch::parallel
