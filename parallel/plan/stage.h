#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "model/layers/vocabulary.h"
#include "parallel/plan/cluster.h"
#include "parallel/plan/network.h"
#include "parallel/plan/routes.h"

namespace cinch::parallel {

// Units that one pipeline rank runs in one go.
struct Stage {
  // In the order of the stages. All but Layers exist only where the vocabulary is spread.
  enum class Kind { Embedding, Layers, Head, Loss };

  Kind kind = Kind::Layers;
  int pipeline_rank = 0;
  Range ranks;
  int number = 0;   // Among the stages of layers.
  Range positions;  // Of their units, in sublayers.
  model::VocabularyPart part;

  Cost cost;
  int64_t flops = 0;                     // Forward, per token, of all its ranks together.
  std::array<double, kParts> seconds{};  // With its sums, and the packing of what it sends and receives.
  double slice_bytes = 0;

  double total_seconds() const { return seconds[kForward] + seconds[kBackward] + seconds[kWeightGradient]; }
};

// A layout's stages and the routes between them, with their costs on the first class of replicas. It is all that the
// search needs of a plan.
struct Arrangement {
  Layout layout;  // With its cuts, its rows of the vocabulary and its shares of the batch.
  std::vector<Stage> stages;
  RouteTable routing;
  std::vector<double> route_bytes;  // Per micro-batch and direction.
  Cluster cluster;

  // Per pipeline rank, the seconds of a micro-batch.
  std::vector<double> loads() const;
  // Of a route's tokens, on each rank of the stage at one of its ends.
  double held_share(const Route& route, int stage) const {
    return layout.sequence && route.is_of_stream() ? 1 / static_cast<double>(stages[stage].ranks.size()) : 1;
  }
};

// Fills in the cuts and the rows where the layout leaves them open.
Arrangement arrange(Layout layout, CostCache& costs);

// Adds what sharded weights cost to the passes of units that have that cost.
void price_sharding(std::array<double, kParts>& seconds, const Cost& cost, const Layout& layout, const Workload& work,
                    const Network& network);

// The one unit of a stage that is not of layers.
model::Unit vocabulary_unit(const Stage& stage, const Layout& layout, const Workload& work, int tensor_rank,
                            int replica = 0);

}  // namespace cinch::parallel
