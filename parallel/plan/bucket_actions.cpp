#include "parallel/plan/bucket_actions.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <set>

// All ranks must post the collectives that they share in one order. A bucket with one holder in each replica involves
// only ranks that run the same passes, so it can go anywhere among those. One with several goes before or after all
// passes, in the order of the replica's buckets.
namespace cinch::parallel {
namespace {

using distributed::Collective;

// A sharded gradient's reduction has at least so many units' passes to finish in, and one that takes time.
constexpr int64_t kLeastLag = 2;

bool has_one_holder(const Share& share) { return share.bucket->kind.holders.size() == 1; }

// As rows, so that threads can share the work.
Operand in_lines(const Operand& flat) { return flat.reshaped(std::gcd<int64_t>(flat.rows * flat.cols, 1024)); }

// The use of vectors and of the embedding is over at once, and hides no collective.
bool takes_time(const Plan& plan, const Bucket& bucket) {
  return std::ranges::any_of(bucket.pieces, [&](const Bucket::Piece& piece) {
    return piece.box.rows.size() > 1 && plan.parameters[piece.parameter].role != Role::Embedding;
  });
}

// Finds where to post a gather, so that `depth` earlier ones that take time are used meanwhile. Experts count apart, as
// other expert-parallel ranks have other buckets of those.
class Lookahead {
 public:
  Lookahead(const Plan& plan, size_t depth) : plan_(plan), depth_(depth) {}

  // Needs come in order.
  int64_t post_for(int64_t need, const Share& share) {
    std::vector<int64_t>& needs = needs_.at(share.bucket->kind.of_experts ? 1 : 0);
    const size_t earlier = needs.size() - (!needs.empty() && needs.back() == need ? 1 : 0);
    if (earlier == needs.size() && takes_time(plan_, *share.bucket)) needs.push_back(need);
    return earlier >= depth_ ? needs[earlier - depth_] : 0;
  }

 private:
  const Plan& plan_;
  size_t depth_;
  std::array<std::vector<int64_t>, 2> needs_;
};

class BucketScheduler {
 public:
  BucketScheduler(const Plan& plan, int rank, const Shares& shares, const std::vector<UnitPass>& passes,
                  Program& program)
      : plan_(plan),
        rank_(rank),
        shares_(shares),
        program_(program),
        end_(PlacedAction::before(std::ssize(passes))),
        needed_(shares.first_of_span.size(), end_),
        summed_(shares.first_of_span.size(), 0) {
    std::map<std::pair<int, int>, size_t> known;
    for (int64_t pass = 0; pass < std::ssize(passes); ++pass) {
      for (const SpanUse& use : passes[pass].uses) {
        if (takes_time(plan, *shares_in(use.span).front().bucket)) long_passes_.insert(pass);
        if (use.buffer >= 0) {
          const auto [entry, is_new] = known.try_emplace({use.buffer, passes[pass].micro}, lives_.size());
          if (is_new) lives_.push_back({use, passes[pass].micro, pass});
          lives_[entry->second].last = pass;
        } else if (use.region == kWeights) {
          needed_[use.span] = std::min(needed_[use.span], PlacedAction::before(pass));
        } else {
          summed_[use.span] = PlacedAction::after(pass);
        }
      }
    }
  }

  // Actions at one position keep the order in which they are added here.
  std::vector<PlacedAction> schedule(bool training) {
    place_lives();
    if (training && plan_.layout.shard_optimizer) gather_updated_weights();
    if (training) clear_sums();
    for (const Life& life : lives_) {
      if (life.use.region == kGradients) scatter_gradients(life);
    }
    if (training) reduce_gradients();
    for (const Life& life : lives_) {
      if (life.use.region == kWeights) gather_weights(life);
    }
    for (const Life& life : lives_) begin_use(life);
    std::ranges::stable_sort(actions_, {}, &PlacedAction::position);
    return std::move(actions_);
  }

 private:
  // Of a sharded span's whole weights or gradients, in one pass of a stage.
  struct Life {
    SpanUse use;
    int micro = 0;
    int64_t first = 0;  // Units' passes.
    int64_t last = 0;
    int64_t far_end = 0;  // The position at which its gather is posted, or its reduction awaited.
  };
  // Per bucket of a span. They serve every micro-batch.
  struct BufferOps {
    int zero = -1;
    std::vector<int> locals;  // Copies from the kept weights, or adds to the kept gradients.
    std::vector<int> collectives;
  };

  std::span<const Share> shares_in(int span) const {
    return std::span(shares_.shares)
        .subspan(shares_.first_of_span[span], plan_.holdings_of(rank_).spans[span].buckets.size());
  }

  void add(int64_t position, Action::Kind kind, int op, int micro = 0) {
    actions_.push_back({position, {.kind = kind, .of_bucket = true, .op = op, .micro = micro}});
  }

  void place_lives() {
    Lookahead lookahead(plan_, 1);
    for (Life& life : lives_) {
      const int span = life.use.span;
      if (life.use.region == kWeights) {
        life.far_end = lookahead.post_for(PlacedAction::before(life.first), shares_in(span).front());
        needed_[span] = std::min(needed_[span], life.far_end);
      } else {
        const int64_t lag = std::clamp(life.last + 1 - life.first, kLeastLag, 4 * kLeastLag);
        const auto hiding = long_passes_.upper_bound(life.last);
        life.far_end = hiding == long_passes_.end()
                           ? end_
                           : std::min(end_, PlacedAction::before(std::max(life.last + lag, *hiding) + 1));
        summed_[span] = std::max(summed_[span], life.far_end);
      }
    }
  }

  void gather_updated_weights() {
    std::vector<const Share*> shares = in_bucket_order(shares_);
    const auto need = [&](const Share* share) { return has_one_holder(*share) ? needed_[share->span] : -1; };
    std::ranges::stable_sort(shares, {}, need);
    Lookahead lookahead(plan_, plan_.execution.traits().gathers_ahead);
    std::vector<std::pair<int64_t, int>> waits;
    for (const Share* share : shares) {
      Op gather = copy_group_op(plan_, rank_, *share, Collective::Kind::AllGather, kWeights);
      if (gather.communication()->collective.group < 0 || share->bucket->kind.is_frozen) continue;
      waits.emplace_back(needed_[share->span], program_.add(std::move(gather)));
      add(has_one_holder(*share) ? lookahead.post_for(need(share), *share) : 0, Action::Kind::Post,
          waits.back().second);
    }
    for (const auto& [position, op] : waits) add(position, Action::Kind::Wait, op);
  }

  void clear_sums() {
    const int64_t values = shares_.gradient_bytes / device::kF32Bytes;
    if (values > 0) add(0, Action::Kind::Run, program_.add(zero_op(in_lines({kGradients, -1, 0, 1, values, values}))));
    add(0, Action::Kind::Run, program_.add(zero_op(sums_operand(plan_))));
  }

  void reduce_gradients() {
    const auto kind = plan_.layout.shard_optimizer ? Collective::Kind::ReduceScatter : Collective::Kind::AllReduce;
    std::vector<const Share*> shares = in_bucket_order(shares_);
    std::stable_partition(shares.begin(), shares.end(), [](const Share* share) { return has_one_holder(*share); });
    std::vector<int> posted;
    for (const Share* share : shares) {
      Op reduce = copy_group_op(plan_, rank_, *share, kind, kGradients);
      if (reduce.communication()->collective.group < 0 || share->bucket->kind.is_frozen) continue;
      if (!share->contributes && !share->kept.empty())
        add(end_, Action::Kind::Run, program_.add(zero_op(share->gradients(share->kept))));
      posted.push_back(program_.add(std::move(reduce)));
      // A weight that no pass adds to waits until the gradients are cleared.
      const int64_t summed = summed_[share->span];
      add(has_one_holder(*share) && summed > 0 ? summed : end_, Action::Kind::Post, posted.back());
    }
    for (const int op : posted) add(end_, Action::Kind::Wait, op);
  }

  const BufferOps& ops_of(const SpanUse& use) {
    const auto [entry, is_new] = buffer_ops_.try_emplace(use.buffer);
    BufferOps& ops = entry->second;
    if (!is_new) return ops;
    const bool gathers = use.region == kWeights;
    const int64_t values = plan_.holdings_of(rank_).spans[use.span].values;
    const device::DType dtype = gathers ? shares_in(use.span).front().bucket->kind.dtype : device::DType::F32;
    const Operand whole{kArena, use.buffer, 0, 1, values, values, dtype};
    if (!gathers) ops.zero = program_.add(zero_op(in_lines(whole)));
    for (const Share& share : shares_in(use.span)) {
      const auto part = [&](Range range) { return whole.view({{0, 1}, range.shifted(share.start)}); };
      const Operand own = in_lines(part(share.kept));
      ops.locals.push_back(program_.add(gathers ? copy_op(own, in_lines(share.weights(share.kept)))
                                                : add_op(in_lines(share.gradients(share.kept)), own)));
      const Collective collective{gathers ? Collective::Kind::AllGather : Collective::Kind::ReduceScatter, -1,
                                  shard_group_of(plan_, rank_, *share.bucket), true};
      ops.collectives.push_back(program_.add(collective_op(collective, {part({0, share.bucket->values}).reshaped(1)})));
    }
    return ops;
  }

  void gather_weights(const Life& life) {
    const BufferOps& ops = ops_of(life.use);
    for (const int op : ops.locals) add(life.far_end, Action::Kind::Run, op, life.micro);
    for (const int op : ops.collectives) add(life.far_end, Action::Kind::Post, op, life.micro);
  }

  void begin_use(const Life& life) {
    const BufferOps& ops = ops_of(life.use);
    const int64_t position = PlacedAction::before(life.first);
    if (life.use.region == kGradients) return add(position, Action::Kind::Run, ops.zero, life.micro);
    for (const int op : ops.collectives) add(position, Action::Kind::Wait, op, life.micro);
  }

  void scatter_gradients(const Life& life) {
    const BufferOps& ops = ops_of(life.use);
    for (const int op : ops.collectives) {
      add(PlacedAction::after(life.last), Action::Kind::Post, op, life.micro);
      add(life.far_end, Action::Kind::Wait, op, life.micro);
    }
    for (const int op : ops.locals) add(life.far_end, Action::Kind::Run, op, life.micro);
  }

  const Plan& plan_;
  int rank_;
  const Shares& shares_;
  Program& program_;
  int64_t end_;
  // Per span: where its kept weights are first read, and where its kept gradients are whole.
  std::vector<int64_t> needed_;
  std::vector<int64_t> summed_;
  std::set<int64_t> long_passes_;  // Those that take time.
  std::vector<Life> lives_;        // In the order of their first use.
  std::map<int, BufferOps> buffer_ops_;
  std::vector<PlacedAction> actions_;
};

}  // namespace

Op copy_group_op(const Plan& plan, int rank, const Share& share, Collective::Kind kind, Region region) {
  const Operand kept = region == kWeights ? share.weights(share.kept) : share.gradients(share.kept);
  return collective_op({kind, -1, copy_group_of(plan, rank, *share.bucket), true}, {kept.reshaped(1)});
}

std::vector<PlacedAction> bucket_actions(const Plan& plan, int rank, const Shares& shares,
                                         const std::vector<UnitPass>& passes, bool training, Program& program) {
  return BucketScheduler(plan, rank, shares, passes, program).schedule(training);
}

Program weight_all_gather_program(const Plan& plan, int rank, const Shares& shares) {
  Program program;
  for (const Share* share : in_bucket_order(shares)) {
    Op gather = copy_group_op(plan, rank, *share, Collective::Kind::AllGather, kWeights);
    if (plan.layout.shard_optimizer && gather.communication()->collective.group >= 0) program.add(std::move(gather));
  }
  for (const Action::Kind kind : {Action::Kind::Post, Action::Kind::Wait}) {
    for (int op = 0; op < std::ssize(program.ops); ++op) program.actions.push_back({.kind = kind, .op = op});
  }
  return program;
}

}  // namespace cinch::parallel
