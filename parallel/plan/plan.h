#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "distributed/communicator.h"
#include "parallel/plan/buckets.h"
#include "parallel/plan/simulation.h"
#include "parallel/plan/timetable.h"

namespace cinch::parallel {

// The sets of ranks that take part in collectives, each listed once. A single rank needs none, and has the index -1.
class Groups {
 public:
  int add(const distributed::Group& group);
  int index_of(const distributed::Group& group) const { return group.size() < 2 ? -1 : indices_.at(group); }
  const std::vector<distributed::Group>& all() const { return groups_; }

 private:
  std::vector<distributed::Group> groups_;
  std::map<distributed::Group, int> indices_;
};

// What all ranks agree on. A rank's own list of actions is derived from it in program.h.
struct Plan : Workload, Arrangement {
  Timetable timetable;
  Simulation simulation;
  std::vector<Parameter> parameters;
  Groups groups;
  std::vector<std::vector<int>> tensor_groups;  // Per replica and pipeline rank: one of `groups`, or -1.
  std::vector<int> expert_groups;               // Per rank, likewise.
  std::vector<int> context_groups;              // Likewise.
  std::vector<int> replica_groups;              // Per rank of a replica, where the routers need them.
  int everyone = -1;                            // The group of all ranks.
  // Forward and backward: three times the forward matmuls, less those that are skipped or frozen.
  int64_t flops_per_token = 0;
  bool forward_only = false;  // The ranks hold no gradients, and their `train` programs only evaluate.
  // By their place in lockstep, as far as they were asked for: a rank of a large job needs only its own.
  mutable std::map<int, std::shared_ptr<const Replica>> built_replicas;

  int rank_in_replica(int rank) const { return rank % layout.ranks_per_replica(); }
  int replica_of(int rank) const { return rank / layout.ranks_per_replica(); }
  int expert_rank_of(int rank) const { return replica_of(rank) % layout.expert; }
  int context_rank_of(int rank) const { return replica_of(rank) % layout.context; }
  int data_replica_of(int rank) const { return replica_of(rank) / layout.context; }
  const Replica& replica_at(int rank) const;
  const Holdings& holdings_of(int rank) const { return replica_at(rank).holdings[rank_in_replica(rank)]; }
  const std::vector<model::Unit>& units_of(int stage, int rank) const {
    return replica_at(rank).units[stage][rank_in_replica(rank) - stages[stage].ranks.begin];
  }
  // The first rank that holds as much as this one. Replicas differ in that only by their count of experts.
  int first_like(int rank) const;
  // Of the replicas that have the most.
  int micro_batches() const { return layout.micro_batches(batch); }
  Range micro_batches_of(int rank) const { return layout.micro_batches_of(batch, replica_of(rank)); }
  // In a step of only so many sequences, of which each replica takes its usual share.
  Range micro_batches_of(int rank, int64_t sequences) const;
  int64_t micro_tokens() const { return layout.micro_batch * batch.sequence; }
  int64_t tokens_of(int rank) const { return layout.tokens_of(batch, context_rank_of(rank)); }  // Among those.
  int64_t parameter_count() const;
  std::vector<TensorShape> tensor_shapes() const;
  // The heaviest pipeline rank's FLOPs per rank, over the mean: 1 is perfect.
  double imbalance() const;
};

// Per token, forward and backward.
int64_t training_flops(const std::vector<model::Unit>& units);

// A pure function: it measures nothing, so every rank gets the same plan. It leaves the simulation empty.
Plan make_plan(const Workload& work, const Layout& layout);

}  // namespace cinch::parallel
