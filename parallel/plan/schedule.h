#pragma once

#include <array>
#include <vector>

namespace cinch::parallel {

// The passes of a stage over a micro-batch. The first two are also the directions of a transfer.
enum Part { kForward, kBackward, kWeightGradient, kParts };

// A stage as the scheduler sees it.
struct PipelineTask {
  int pipeline_rank = 0;
  std::array<double, kParts> seconds{};
  int in_flight = 1;  // The most micro-batches between forward and backward.
  // The most between forward and weight gradients, which then fill idle time. Zero makes them part of backward.
  int unfinished = 0;
  bool forward_first = false;  // Backward waits until all micro-batches have passed forward.
  bool urgent = false;         // It is short, and all others wait for it.

  // Its rank's messages take a GPU's lanes (distributed/lane.h), and so do collectives within its passes.
  bool has_lanes = false;
  bool has_collectives = false;

  int paced_by = -1;  // A later task, which forward leads by only a little, so that messages do not pile up there.
};

struct Edge {
  int from = 0;  // Tasks.
  int to = 0;
  double seconds = 0;    // For which it occupies the links of both pipeline ranks.
  int in_parts_at = -1;  // The task, if any, whose ranks each have several peers at the other end.
};

// One entry of a step: a stage's pass over a micro-batch, or a route's transfer of one, which both ends share.
struct Event {
  enum class Kind { Transfer, Pass };

  Kind kind = Kind::Pass;
  int index = 0;  // Of the route, or of the stage.
  Part part = kForward;
  int micro = 0;
  double start = 0;  // Simulated.
  double end = 0;
};

// A replica's step, as one sequence in which every entry follows all that it depends on. Each rank runs its entries in
// this order, so the earliest unfinished one can always run, even if every call blocks. The simulated times only choose
// among such sequences: wrong ones cost time, and never hang.
//
// A pipeline rank never rests while it has a pass that may start, and takes the oldest micro-batch first. A stage takes
// its micro-batches in order, so gradients are summed in order.
std::vector<Event> order_events(const std::vector<PipelineTask>& tasks, const std::vector<Edge>& edges,
                                int micro_batches);

}  // namespace cinch::parallel
