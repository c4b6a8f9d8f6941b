#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "parallel/plan/cluster.h"
#include "parallel/plan/request.h"

namespace cinch::parallel {

// A shape as if the model could be cut anywhere, so that all pipeline ranks take as long and are as full. Times are
// for one micro-batch.
struct Balance {
  double period = 0;    // On each pipeline rank.
  double heaviest = 0;  // Of one sublayer.
  double head = 0;      // On the last pipeline rank alone.
  // From the embedding to the head.
  double forward = 0;
  double backward = 0;
  double weight_gradient = 0;
  double around = 0;  // Once a step, beside the passes.

  // Bytes, summed over the pipeline ranks.
  double fixed = 0;  // All but activations.
  double kept = 0;   // One micro-batch's activations.
  // For each micro-batch that the first stage of a full pipeline has in flight: those that await their backward pass,
  // and those that may await their weight gradients.
  double in_flight = 0;
  double deferred = 0;
  // On one rank: for the largest sublayer, and for the embedding or the head, whichever takes more.
  double largest = 0;
  double ends = 0;
};

// Quick and optimistic figures, by which the search orders the layouts and leaves most of them untried.
class Bounds {
 public:
  struct Outlook {
    std::vector<Balance> levels;  // With ever more recomputation, as far as it may be needed.
    double micro_batches = 0;     // As Cluster::paced_micro_batches().
    double memory = 0;            // Summed over the pipeline ranks.
    double most_memory = 0;       // Of any one.
    double transfer = 0;          // The seconds of the whole stream between two pipeline ranks.
  };
  struct Prospect {
    double seconds = 0;
    double fullness = 0;  // A share of the memory.
  };

  Bounds(const Request& request, CostCache& costs) : request_(request), costs_(costs) {}

  // For up to so many micro-batches in flight per pipeline rank, unless the request has a limit.
  Outlook outlook(const Layout& shape, int in_flight_per_rank);
  // Both are of a layout with its schedule and vocabulary chosen, and perhaps its limit in flight. The bound has the
  // least time in which it fits, and the least memory.
  Prospect bound(const Outlook& outlook, const Layout& layout, std::optional<int> limit) const;
  // As it is likely to turn out with the least recomputation, and with the most.
  std::array<Prospect, 2> guess(const Outlook& outlook, const Layout& layout, std::optional<int> limit) const;

 private:
  // The whole model on one tensor group.
  struct Whole {
    Cost cost;
    Cost largest, embedding, head;
    Balance balance;
  };

  // What a pipeline loses beyond its bound.
  struct Delays {
    double period = 0;
    double latency = 0;    // Of a micro-batch, there and back.
    double sharpness = 0;  // Of the corner where the period's limit meets the latency's, as of a p-norm. Zero is exact.
  };

  const Whole& whole(const Layout& shape, int pipeline_rank, int kind, model::Recompute recompute);
  Balance balance(const Layout& shape, const std::vector<int>& kinds, model::Recompute recompute);
  double seconds(const Balance& balance, const Layout& layout, double micro_batches, double in_flight,
                 const Delays& delays) const;
  Delays likely_delays(const Outlook& outlook, const Balance& balance, const Layout& layout) const;

  const Request& request_;
  CostCache& costs_;
  // By the units' costs, whether the tensor and the expert group span nodes, and the context group's nodes.
  std::map<std::tuple<const void*, bool, bool, int64_t>, Whole> wholes_;
};

}  // namespace cinch::parallel
