#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <vector>

#include "core/box.h"
#include "model/unit.h"

namespace cinch::parallel {

// The tokens of one step.
struct Batch {
  int64_t sequence = 1;
  int64_t sequences = 1;
  int64_t ramp_from = 0;  // If not zero, a step may take any smaller multiple of this instead.

  int64_t tokens() const { return sequences * sequence; }
};

// A placement of stages on pipeline ranks, a priority and a limit on the micro-batches in flight.
enum class Schedule { OneFOneB, GPipe, Interleaved, ZeroBubble, V };
inline constexpr std::array kScheduleNames{"1f1b", "gpipe", "interleaved", "zero_bubble", "v"};
inline constexpr std::array kSpreadNames{"false", "head", "true"};
inline constexpr std::array kRecomputeNames{"none", "cheap", "full"};

inline const char* name_of(Schedule schedule) { return kScheduleNames.at(static_cast<size_t>(schedule)); }
inline const char* name_of(model::Spread spread) { return kSpreadNames.at(static_cast<size_t>(spread)); }
inline const char* name_of(model::Recompute recompute) { return kRecomputeNames.at(static_cast<size_t>(recompute)); }

inline model::Recompute more_than(model::Recompute level) {
  return level == model::Recompute::None ? model::Recompute::Cheap : model::Recompute::Full;
}

// Every choice of how a job's ranks share the work. They are numbered by replica, then by pipeline rank, then
// by tensor-parallel rank. A pipeline rank is one tensor group.
struct Layout {
  enum class Partition { Time, Flops, Even, Given };

  std::vector<int64_t> tensor{1};  // The tensor degree of each pipeline rank.
  bool sequence = false;           // Tensor groups split the stream by tokens.
  // Copies of the pipeline. To weights and experts, a context-parallel rank is one like any other.
  int replicas = 1;
  int context = 1;          // So many neighbours split the same sequences, and make one data-parallel replica.
  int expert = 1;           // Neighbouring replicas form expert groups of so many.
  int shard_weights = 1;    // And so many keep a slice each of the weights and gradients.
  int64_t micro_batch = 1;  // In sequences.
  Schedule schedule = Schedule::OneFOneB;
  int chunks = 1;     // Stages of layers on each pipeline rank.
  int in_flight = 1;  // The most micro-batches between the first stage's forward and backward passes.
  bool bypass = true;
  model::Spread vocab = model::Spread::None;
  bool shard_optimizer = true;
  std::vector<model::Recompute> recompute{model::Recompute::None};  // Per stage of layers.

  // While these two are empty, `partition` is to fill them.
  Partition partition = Partition::Time;
  std::vector<int> cuts;            // The position at which each stage but the first begins, in sublayers.
  std::vector<int64_t> vocab_rows;  // Per pipeline rank, if the vocabulary is spread.
  std::vector<int> shares;          // The micro-batches of each replica, if their speeds differ.

  int pipeline() const { return static_cast<int>(tensor.size()); }
  int stages() const { return pipeline() * chunks; }
  int ranks_per_replica() const { return static_cast<int>(ranks_of(pipeline() - 1).end); }
  int ranks() const { return replicas * ranks_per_replica(); }
  int data_replicas() const { return replicas / context; }
  // Neighbouring replicas that wait for one another in every pass.
  int lockstep() const { return std::lcm(expert, context); }
  // Within its passes.
  bool has_collectives() const { return std::ranges::max(tensor) * lockstep() > 1; }
  // Of a micro-batch. The first context-parallel rank has the most.
  int64_t tokens_of(const Batch& batch, int context_rank = 0) const {
    return micro_batch * shard(batch.sequence, context, context_rank).size();
  }
  model::Spread spread() const { return pipeline() > 1 ? vocab : model::Spread::None; }
  bool spreads_head() const { return spread() != model::Spread::None; }
  bool spreads_embedding() const { return spread() == model::Spread::Both; }
  bool defers_weights() const { return schedule == Schedule::ZeroBubble || schedule == Schedule::V; }

  int pipeline_rank_of(int stage) const {
    return schedule == Schedule::V && stage >= pipeline() ? stages() - 1 - stage : stage % pipeline();
  }
  Range ranks_of(int pipeline_rank) const {
    Range ranks;
    for (int before = 0; before <= pipeline_rank; ++before) ranks = {ranks.end, ranks.end + tensor[before]};
    return ranks;
  }
  // Of a rank within a replica.
  int pipeline_rank_at(int rank) const {
    int pipeline_rank = 0;
    for (int64_t end = tensor[0]; end <= rank;) end += tensor[++pipeline_rank];
    return pipeline_rank;
  }

  // The replicas that hold a weight, and over how many neighbours among those it is sharded.
  int copies(bool of_experts) const { return of_experts ? replicas / expert : replicas; }
  int shards(bool of_experts) const {
    return of_experts ? shard_weights / std::gcd(shard_weights, expert) : shard_weights;
  }

  // Of those in a step. Without `shares` the first replicas may have one more. All in lockstep have as many.
  Range micro_batches_of(const Batch& batch, int replica) const {
    if (!shares.empty()) {
      const int before = std::reduce(shares.begin(), shares.begin() + replica - replica % context) / context;
      return {before, before + shares[replica]};
    }
    const int together = lockstep() / context;
    const Range rounds = shard(batch.sequences / micro_batch / together, replicas / lockstep(), replica / lockstep());
    return Range{0, rounds.size()}.shifted(rounds.begin * together + replica % lockstep() / context * rounds.size());
  }
  int micro_batches(const Batch& batch) const {
    return shares.empty() ? static_cast<int>(micro_batches_of(batch, 0).size()) : std::ranges::max(shares);
  }
};

inline constexpr int kMaxRanks = 1 << 16;

}  // namespace cinch::parallel
