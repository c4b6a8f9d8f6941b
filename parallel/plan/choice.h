#pragma once

#include <vector>

#include "parallel/plan/plan.h"
#include "parallel/plan/search.h"

namespace cinch::parallel {

// The plan that the search found best, and its rivals.
struct Choice {
  Plan plan;
  std::vector<Candidate> candidates;  // The plan's own first.
};

// It keeps to the limit on memory by the exact count, if any layout does.
Choice choose_plan(const Request& request, const Workload& work);

// For showing them: adds plain data parallelism if the ranks can share the batch, and simulates all.
void complete_rivals(const Request& request, Choice& choice);

// Per rank, all that cinch itself allocates on the device.
std::vector<int64_t> rank_bytes(const Plan& plan);

}  // namespace cinch::parallel
