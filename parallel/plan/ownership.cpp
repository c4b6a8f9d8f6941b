#include "parallel/plan/ownership.h"

#include <algorithm>

#include "core/transformed.h"

namespace cinch::parallel {
namespace {

using device::kF32Bytes;

Range member_part(Range values, int64_t members, int64_t member) {
  return member_rows(values.size(), members, member).shifted(values.begin);
}

int64_t member_at(Range values, int64_t members, int64_t position) {
  const int64_t each = values.size() / members;
  return each == 0 ? members - 1 : std::min((position - values.begin) / each, members - 1);
}

Operand row_operand(Region region, int64_t offset, Range values, device::DType dtype) {
  return {region, -1, offset + values.begin * device::size_of(dtype), 1, values.size(), values.size(), dtype};
}

// Its values that lie in `range` of the bucket.
void add_blocks(const Bucket::Piece& piece, Range range, Block block, int64_t most_values, std::vector<Block>& blocks) {
  const Range own = intersect(range.shifted(-piece.offset), {0, piece.box.rows.size() * piece.stride});
  block.parameter = piece.parameter;
  block.stride = piece.stride;
  for (int64_t at = own.begin; at < own.end;) {
    const int64_t row = at / piece.stride;
    const int64_t col = at % piece.stride;
    const int64_t rows =
        col > 0 ? 1 : std::clamp<int64_t>((own.end - at) / piece.stride, 1, ceil_div(most_values, piece.stride));
    const Range cols = intersect(Range{col, own.end - row * piece.stride}, {0, piece.box.cols.size()});
    block.box = {Range{row, row + rows}.shifted(piece.box.rows.begin), cols.shifted(piece.box.cols.begin)};
    block.offset = piece.offset + at;
    if (!cols.empty()) blocks.push_back(block);
    at = (row + rows) * piece.stride;
  }
}

}  // namespace

Copies::Copies(const Layout& layout, bool of_experts, int expert_rank)
    : ranks_per_replica_(layout.ranks_per_replica()),
      first_(of_experts ? expert_rank * ranks_per_replica_ : 0),
      step_((of_experts ? layout.expert : 1) * ranks_per_replica_),
      count_(layout.copies(of_experts)),
      shards_(layout.shards(of_experts)) {}

distributed::Group Copies::ranks(const std::vector<int>& within, Range copies, int step) const {
  distributed::Group group;
  for (int64_t copy = copies.begin; copy < copies.end; copy += step) {
    for (const int rank : within) group.push_back(static_cast<int>(first_ + copy * step_ + rank));
  }
  return group;
}

distributed::Group Copies::shard_group(int rank) const {
  const int64_t outer = index_of(rank) / shards_;
  return ranks({rank % ranks_per_replica_}, Range{outer, outer + 1}.scaled(shards_));
}

distributed::Group Copies::copy_group(const Bucket::Kind& kind, int rank) const {
  return ranks(kind.holders, {index_of(rank) % shards_, count_}, shards_);
}

void Copies::for_each_owner(const Bucket& bucket, Range values, const std::function<void(int, Range)>& visit) const {
  const std::vector<int>& holders = bucket.kind.holders;
  const int64_t members = count_ / shards_ * std::ssize(holders);
  while (!values.empty()) {
    const int64_t shard = member_at({0, bucket.values}, shards_, values.begin);
    const Range slice = member_rows(bucket.values, shards_, shard);
    const int64_t member = member_at(slice, members, values.begin);
    const Range part = intersect(values, member_part(slice, members, member));
    const int64_t copy = member / std::ssize(holders) * shards_ + shard;
    visit(static_cast<int>(first_ + copy * step_ + holders[member % holders.size()]), part);
    values.begin = part.end;
  }
}

Operand Share::weights(Range values) const {
  return row_operand(kWeights, weights_offset, values.shifted(-kept.begin), bucket->kind.dtype);
}

Operand Share::gradients(Range values) const {
  return row_operand(kGradients, gradients_offset, values.shifted(-kept.begin), device::DType::F32);
}

Operand Share::f32_copy(int64_t index, Range values) const {
  return row_operand(kStates, states_offset + index * state_bytes, values.shifted(-updated.begin), device::DType::F32);
}

Shares shares_of(const Plan& plan, int rank) {
  const Replica& replica = plan.replica_at(rank);
  const int within = plan.rank_in_replica(rank);
  Shares own;
  for (const Holdings::Span& span : replica.holdings[within].spans) {
    own.first_of_span.push_back(static_cast<int>(own.shares.size()));
    int64_t start = 0;
    for (const int index : span.buckets) {
      const Bucket& bucket = replica.buckets[index];
      const std::vector<int>& holders = bucket.kind.holders;
      const Copies copies(plan.layout, bucket.kind.of_experts, plan.expert_rank_of(rank));
      const int64_t members = copies.count() / copies.shards() * std::ssize(holders);
      const int64_t member = copies.index_of(rank) / copies.shards() * std::ssize(holders) +
                             (std::ranges::find(holders, within) - holders.begin());
      Share& share = own.shares.emplace_back();
      share.bucket = &bucket;
      share.span = static_cast<int>(own.first_of_span.size()) - 1;
      share.start = std::exchange(start, start + bucket.values);
      share.contributes = std::ranges::binary_search(bucket.kind.contributors, within);
      share.is_sharded = copies.shards() > 1;
      share.kept = member_rows(bucket.values, copies.shards(), copies.index_of(rank) % copies.shards());
      share.owned = member_part(share.kept, members, member);
      share.updated = plan.layout.shard_optimizer ? share.owned : share.kept;

      // The last part of a cut is the largest, by less than the members.
      const int64_t most_kept = member_rows(bucket.values, copies.shards(), copies.shards() - 1).size();
      const bool is_even = bucket.values % (copies.shards() * members) == 0;
      const int64_t most_owned = most_kept / members + (is_even ? 0 : members);
      share.weights_offset = own.weight_bytes;
      share.gradients_offset = own.gradient_bytes;
      share.states_offset = own.state_bytes;
      share.state_bytes =
          round_up((plan.layout.shard_optimizer ? most_owned : most_kept) * kF32Bytes, device::kAlignment);
      share.states = plan.optimizer.f32_copies(bucket.kind.dtype, plan.parameters[bucket.pieces.front().parameter]);
      if (bucket.kind.is_frozen) share.states = share.has_master() ? 1 : 0;
      own.weight_bytes += most_kept * device::size_of(bucket.kind.dtype);
      own.gradient_bytes += bucket.kind.is_frozen ? 0 : most_kept * kF32Bytes;
      own.state_bytes += share.states * share.state_bytes;
    }
    own.weight_bytes = round_up(own.weight_bytes, device::kAlignment);
    own.gradient_bytes = round_up(own.gradient_bytes, device::kAlignment);
  }
  return own;
}

std::vector<const Share*> in_bucket_order(const Shares& shares) {
  std::vector<const Share*> ordered = transformed(shares.shares, [](const Share& share) { return &share; });
  std::ranges::sort(ordered, {}, &Share::bucket);
  return ordered;
}

int shard_group_of(const Plan& plan, int rank, const Bucket& bucket) {
  return plan.groups.index_of(Copies(plan.layout, bucket.kind.of_experts, plan.expert_rank_of(rank)).shard_group(rank));
}

int copy_group_of(const Plan& plan, int rank, const Bucket& bucket) {
  const Copies copies(plan.layout, bucket.kind.of_experts, plan.expert_rank_of(rank));
  return plan.groups.index_of(copies.copy_group(bucket.kind, rank));
}

Operand Block::shaped(Operand row) const {
  row.rows = box.rows.size();
  row.cols = box.cols.size();
  row.stride = stride;
  return row;
}

std::vector<Block> blocks_of(const Plan& plan, const Shares& shares, Range Share::*part) {
  std::vector<Block> blocks;
  for (int index = 0; index < std::ssize(shares.shares); ++index) {
    const Share& share = shares.shares[index];
    const Range all = share.*part;
    for (const Bucket::Piece& piece : share.bucket->pieces) {
      for (const Range range : {Range{all.begin, share.owned.begin}, share.owned, Range{share.owned.end, all.end}}) {
        add_blocks(piece, range, {.share = index, .is_owned = range == share.owned},
                   plan.execution.traits().block_values, blocks);
      }
    }
  }
  return blocks;
}

int64_t kept_values(const Plan& plan, int rank) {
  const Replica& replica = plan.replica_at(plan.first_like(rank));
  int64_t values = 0;
  for (const Holdings::Span& span : replica.holdings[plan.rank_in_replica(rank)].spans) {
    for (const int index : span.buckets) {
      int64_t in_bucket = 0;
      for (const Bucket::Piece& piece : replica.buckets[index].pieces) in_bucket += piece.box.size();
      values += ceil_div(in_bucket, plan.layout.shards(replica.buckets[index].kind.of_experts));
    }
  }
  return values;
}

}  // namespace cinch::parallel
