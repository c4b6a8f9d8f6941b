#pragma once

#include <cstdint>
#include <vector>

#include "parallel/plan/ownership.h"
#include "parallel/plan/simulation.h"

namespace cinch::parallel {

// What all ranks agree on. A rank's own list of actions is derived from it in program.h.
struct Plan : Workload, Arrangement {
  Simulation simulation;
  std::vector<Parameter> parameters;
  std::vector<StageUnits> units;  // Per stage.
  std::vector<LocalShards> local_shards;
  std::vector<HiddenMatrix> matrices;  // Under Muon.
  std::vector<Block> blocks;
  Groups groups;
  std::vector<std::vector<int>> tensor_groups;  // Per replica and pipeline rank: one of `groups`, or -1.
  std::vector<int> expert_groups;               // Per rank, likewise.
  std::vector<int> replica_groups;              // Per rank of a replica, where the routers need them.
  int everyone = -1;                            // The group of all ranks.
  // Forward and backward: three times the forward matmuls, less those that are skipped.
  int64_t flops_per_token = 0;
  bool forward_only = false;  // The ranks hold no gradients, and their `train` programs only evaluate.

  int rank_in_replica(int rank) const { return rank % (static_cast<int>(local_shards.size()) / layout.expert); }
  int replica_of(int rank) const { return rank / (static_cast<int>(local_shards.size()) / layout.expert); }
  const LocalShards& shards_of(int rank) const { return local_shards[rank % local_shards.size()]; }
  const std::vector<model::Unit>& units_of(int stage, int rank) const {
    const Range ranks = stages[stage].ranks;
    return units[stage][replica_of(rank) % layout.expert * ranks.size() + rank_in_replica(rank) - ranks.begin];
  }
  int micro_batches() const { return layout.micro_batches(batch); }
  int64_t micro_tokens() const { return layout.micro_batch * batch.sequence; }
  // Whether the rank takes the optimizer's step on a block, as its owner or beside it.
  bool updates(int rank, const Block& block) const {
    return block.owner == rank || (!layout.shard_optimizer && groups.contains(block.contributors, rank));
  }
  // In the flat buffers of a rank that holds it.
  Range extent_of(int rank, const Block& block) const {
    return shards_of(rank).extent_of(parameters[block.parameter].shape.name, block.box);
  }
  int64_t parameter_count() const;
  std::vector<TensorShape> tensor_shapes() const;
  // The heaviest pipeline rank's FLOPs per rank, over the mean: 1 is perfect.
  double imbalance() const;
};

// A pure function: it measures nothing, so every rank gets the same plan.
Plan make_plan(const Workload& work, const Layout& layout);

}  // namespace cinch::parallel
