#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "parallel/plan/operand.h"
#include "parallel/plan/plan.h"

// Every value of a bucket has one owner, which receives its summed gradient, counts it in the norm, updates and saves
// it, and returns it to the other holders. Replicas, tied embeddings and repeated key/value heads are all this rule.
//
// A bucket is cut twice, as member_rows() cuts. Under parallel.shard_weights, each rank of a shard group keeps one
// slice of it; otherwise a rank keeps it all. The ranks that keep the same slice are a copy group, and each owns a
// part.
namespace cinch::parallel {

// The replicas that hold some weights: all of them, or those of one expert-parallel rank.
class Copies {
 public:
  Copies(const Layout& layout, bool of_experts, int expert_rank);

  int count() const { return count_; }
  int shards() const { return shards_; }
  // Which of the copies a rank's replica is.
  int index_of(int rank) const { return rank / step_; }
  // Some ranks within a replica, in every `step`th of `copies`.
  distributed::Group ranks(const std::vector<int>& within, Range copies, int step = 1) const;

  distributed::Group shard_group(int rank) const;
  distributed::Group copy_group(const Bucket::Kind& kind, int rank) const;
  // Calls visit(owner, its part of `values`).
  void for_each_owner(const Bucket& bucket, Range values, const std::function<void(int, Range)>& visit) const;

 private:
  int ranks_per_replica_;
  int first_;  // The first rank of the first copy, and from there to that of the next.
  int step_;
  int count_;
  int shards_;
};

// One rank's part in a bucket. Ranges count the bucket's values.
struct Share {
  const Bucket* bucket = nullptr;
  int span = 0;       // Of the rank's holdings,
  int64_t start = 0;  // and where the bucket lies in it.
  bool contributes = false;
  bool is_sharded = false;
  Range kept;
  Range owned;
  Range updated;  // What it owns or, with an optimizer that is not sharded, all that it keeps.

  // Of `kept`, and of `updated`, in bytes.
  int64_t weights_offset = 0;
  int64_t gradients_offset = 0;
  int64_t states_offset = 0;
  int64_t state_bytes = 0;  // From one state to the next.
  int64_t states = 0;       // With the master weights first, if there are any.

  // Each is one row.
  Operand weights(Range values) const;
  Operand gradients(Range values) const;
  Operand master(Range values) const { return has_master() ? f32_copy(0, values) : weights(values); }
  Operand state(int64_t index, Range values) const { return f32_copy(index + (has_master() ? 1 : 0), values); }
  bool has_master() const { return bucket->kind.dtype != device::DType::F32; }

 private:
  Operand f32_copy(int64_t index, Range values) const;
};

// In the order of its spans. Every replica takes as much room as the one with the largest parts.
struct Shares {
  std::vector<Share> shares;
  std::vector<int> first_of_span;
  int64_t weight_bytes = 0;
  int64_t gradient_bytes = 0;
  int64_t state_bytes = 0;
};
Shares shares_of(const Plan& plan, int rank);
// The order that all ranks agree on.
std::vector<const Share*> in_bucket_order(const Shares& shares);

// Their indices in the plan's groups.
int shard_group_of(const Plan& plan, int rank, const Bucket& bucket);
int copy_group_of(const Plan& plan, int rank, const Bucket& bucket);

// A box of a parameter, small enough to load or save in one go: whole rows of a piece, or a part of one row.
struct Block {
  int parameter = 0;
  Box box;
  int share = 0;
  int64_t offset = 0;  // In the bucket.
  int64_t stride = 0;
  bool is_owned = true;

  Range values() const { return {offset, offset + (box.rows.size() - 1) * stride + box.cols.size()}; }
  // From one of its share's operands for values().
  Operand shaped(Operand row) const;
};
// Those in `updated` or `kept` of each share.
std::vector<Block> blocks_of(const Plan& plan, const Shares& shares, Range Share::*part = &Share::updated);

// The parameters' values that a rank keeps.
int64_t kept_values(const Plan& plan, int rank);

}  // namespace cinch::parallel
