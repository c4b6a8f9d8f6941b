#pragma once

#include <cstdint>
#include <vector>

#include "model/settings.h"
#include "parallel/plan/layout.h"
#include "parallel/plan/ownership.h"
#include "parallel/plan/routes.h"
#include "parallel/plan/schedule.h"
#include "parallel/plan/stage.h"

namespace cinch::parallel {

// What all ranks agree on. A rank's own list of actions is derived from it in program.h.
struct Plan {
  model::ModelSettings model;
  Batch batch;
  Layout layout;
  model::Execution execution;

  std::vector<Parameter> parameters;
  std::vector<Stage> stages;
  Routing routing;
  std::vector<Event> events;
  std::vector<Holding> holdings;  // Per place.
  std::vector<Block> blocks;
  Groups groups;
  std::vector<std::vector<int>> tensor_groups;  // Per replica and stage: a group, or -1.
  int everyone = -1;                            // The group of all ranks.
  // Forward and backward: three times the forward products, less those that are skipped.
  int64_t flops_per_token = 0;

  int place_of(int rank) const { return rank % static_cast<int>(holdings.size()); }
  int replica_of(int rank) const { return rank / static_cast<int>(holdings.size()); }
  // Of one replica in one step.
  int micro_batches() const { return static_cast<int>(batch.micro_batches() / layout.replicas); }
  int64_t micro_tokens() const { return batch.micro_batch * batch.sequence; }
  int64_t parameter_count() const;
  std::vector<TensorShape> tensor_shapes() const;
  // The heaviest stage's load per rank, over the mean: 1 is perfect.
  double imbalance() const;
};

// A pure function: it measures nothing, so every rank gets the same plan.
Plan make_plan(const model::ModelSettings& model, const Batch& batch, const Layout& layout,
               const model::Execution& execution);

}  // namespace cinch::parallel
