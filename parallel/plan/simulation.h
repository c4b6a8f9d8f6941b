#pragma once

#include <cstdint>
#include <vector>

#include "parallel/plan/schedule.h"

namespace cinch::parallel {

struct Plan;

// One step, as the ranks' own programs would take it on the plan's machine.
struct Simulation {
  // For each rank of its tensor group. Times are in seconds.
  struct PipelineRank {
    double passes = 0;  // Their ops, and the collectives within them.
    double update = 0;  // With clearing the gradients, and without waiting for the agreement.
    double muon = 0;    // The part of `update` that is Muon's iteration, with its messages.
    // From the start of the step: when its last pass ends, when the ranks have agreed, and when its update ends.
    double end = 0;
    double agreed = 0;
    double updated = 0;

    int64_t collectives = 0;  // Without transfers between stages.
    double bucket_bytes = 0;  // What it sends of weights and gradients,
    double muon_bytes = 0;    // and to and from Muon's workers.
  };

  std::vector<Event> passes;
  std::vector<PipelineRank> pipeline_ranks;
  double seconds = 0;
  double bubble = 0;  // The share of the ranks' time outside passes and the update.
};

// It walks the actions of one rank for each pipeline rank and class of replicas. The other ranks of a tensor group, and
// the other replicas, are taken to keep pace. The passes and the pipeline ranks are those of the first class.
Simulation simulate(const Plan& plan);

}  // namespace cinch::parallel
