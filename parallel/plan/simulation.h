#pragma once

#include <vector>

#include "parallel/plan/stage.h"

namespace cinch::parallel {

// One simulated step of an arrangement.
struct Simulation {
  // For each rank of its tensor group.
  struct PipelineRank {
    double passes = 0;  // Seconds, as are the next three, which follow the last pass.
    double reduce = 0;  // As far as the passes do not hide it.
    double update = 0;
    double all_gather = 0;
    double muon = 0;  // The part of `update` that is Muon's iteration, with its messages.
    double end = 0;   // Of its last pass.
    ParameterBytes parameter_bytes;
    double bytes = 0;  // An estimate. A rank's programs give the exact figure.
  };

  std::vector<PipelineTask> tasks;  // Per stage.
  std::vector<Event> events;
  std::vector<PipelineRank> pipeline_ranks;
  double update_start = 0;  // All ranks wait for the gradient's norm.
  double seconds = 0;
  double bubble = 0;  // The share of the ranks' time outside passes and the update.

  double peak_bytes() const;
};

// With more than `most_micro_batches`, it simulates only so many and extends their steady pace.
Simulation simulate(const Arrangement& arrangement, const Workload& work, int most_micro_batches = INT32_MAX);

}  // namespace cinch::parallel
