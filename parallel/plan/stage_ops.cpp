#include "parallel/plan/stage_ops.h"

#include <algorithm>

#include "core/transformed.h"

namespace cinch::parallel {
namespace {

using distributed::Collective;
using model::Phase;
using model::Ref;
using model::Unit;
using Space = Ref::Space;

bool is_communicated(const Unit& unit, int buffer) {
  const auto communicates_it = [&](const Phase& phase) {
    return phase.communication() != nullptr && std::ranges::any_of(phase.operands, [&](const Ref& ref) {
             return ref.space == Space::Buffer && ref.index == buffer;
           });
  };
  return std::ranges::any_of(unit.forward, communicates_it) || std::ranges::any_of(unit.backward, communicates_it);
}

UnitOps joined(UnitOps first, const UnitOps& second) {
  first.ops.insert(first.ops.end(), second.ops.begin(), second.ops.end());
  for (const SpanUse& use : second.uses) {
    if (std::ranges::count(first.uses, use) == 0) first.uses.push_back(use);
  }
  return first;
}

// Each unit's weight gradients follow its backward part, but for the `late` units that come first in the model. Theirs
// come at the end, in forward order.
std::vector<UnitOps> with_weight_gradients(const StageOps& ops, size_t late) {
  std::vector<UnitOps> units = ops.passes[kBackward];
  const std::vector<UnitOps>& weights = ops.passes[kWeightGradient];
  for (size_t unit = 0; unit + late < weights.size(); ++unit) units[unit] = joined(units[unit], weights[unit]);
  units.insert(units.end(), weights.rbegin(), weights.rbegin() + static_cast<ptrdiff_t>(late));
  return units;
}

// By route and direction, for both ends of a route within a pipeline rank.
using Messages = std::map<std::pair<const Route*, Part>, Operand>;

class StageBuilder {
 public:
  StageBuilder(const Plan& plan, int rank, const Shares& shares, int stage, Program& program,
               std::vector<PlacedTable>& tables, Messages& messages)
      : plan_(plan),
        rank_(rank),
        shares_(shares),
        index_(stage),
        stage_(plan.stages[stage]),
        tensor_rank_(plan.rank_in_replica(rank) - stage_.ranks.begin),
        tensor_group_(plan.tensor_groups[plan.replica_of(rank)][stage_.pipeline_rank]),
        tokens_{0, plan.tokens_of(rank)},
        stream_rows_(
            plan.placement(plan.layout, stage_.pipeline_rank, {}, static_cast<int>(tensor_rank_), plan.replica_of(rank))
                .stream_rows()),
        program_(program),
        tables_(tables),
        messages_(messages) {}

  StageOps build(bool training) {
    add_slice_buffers();
    StageOps ops;
    for (const SliceRange& range : plan_.routing.zeroed[index_]) {
      ops.prepare[kForward].push_back(add(model::zero_phase(slice_ref(range, kForward))));
    }
    for (const auto& [slice, buffers] : slices_) {
      ops.prepare[kBackward].push_back(
          add(model::zero_phase(slice_ref({slice, {0, buffers[kBackward].cols}}, kBackward))));
    }
    for (const Unit& unit : plan_.units_of(index_, rank_)) add_unit(unit, training, ops);
    std::ranges::reverse(ops.passes[kBackward]);
    std::ranges::reverse(ops.passes[kWeightGradient]);
    order_weight_gradients(ops);
    for (int index = 0; index < std::ssize(plan_.routing.routes); ++index) {
      const Route& route = plan_.routing.routes[index];
      if (route.from == index_) {
        ops.departures[kForward][index] = departure(route, kForward, route.to);
        ops.arrivals[kBackward][index] = arrival(route, kBackward, route.to);
      } else if (route.to == index_) {
        ops.arrivals[kForward][index] = arrival(route, kForward, route.from);
        ops.departures[kBackward][index] = departure(route, kBackward, route.from);
      }
    }
    return ops;
  }

 private:
  bool defers_weights() const { return plan_.timetable.tasks[index_].unfinished > 0; }

  // The embedding's and the wide first layers' gradients would be the last, with nothing to hide their reduction.
  void order_weight_gradients(StageOps& ops) const {
    if (defers_weights()) {
      ops.last_backward = ops.passes[kBackward];
      return;
    }
    const bool reduces_last = plan_.layout.replicas > 1 && plan_.layout.shard_weights == 1;
    ops.last_backward = with_weight_gradients(ops, reduces_last ? ops.passes[kWeightGradient].size() / 3 : 0);
    ops.passes[kBackward] = with_weight_gradients(ops, 0);
    ops.passes[kWeightGradient].clear();
  }

  // What travels between ranks must be packed.
  Operand new_buffer(int64_t rows, int64_t cols, bool packed, device::DType dtype) {
    const int64_t stride = packed ? cols : plan_.execution.traits().row_stride(cols, dtype);
    return {kArena, program_.add_buffer(rows * stride * device::size_of(dtype)), 0, rows, cols, stride, dtype};
  }

  // A slice's two buffers reach as far as the stage touches it or passes it on.
  void add_slice_buffers() {
    std::map<int, Operand> shapes;
    const auto cover = [&](int slice, const Box& box, device::DType dtype) {
      shapes[slice] = {.rows = box.rows.size(), .cols = std::max(shapes[slice].cols, box.cols.end), .dtype = dtype};
    };
    for (const Unit& unit : plan_.units_of(index_, rank_)) {
      for (const model::SliceAccess& access : unit.slices) {
        cover(access.slice, {access.rows, access.cols}, access.dtype);
        splits_[access.slice] = access.split;
      }
    }
    for (const Route& route : plan_.routing.routes) {
      if (route.to != index_) continue;
      for (const SliceRange& range : route.ranges) cover(range.slice, {rows_of(route), range.cols}, route.dtype);
    }
    for (const auto& [slice, shape] : shapes) {
      for (Operand& buffer : slices_[slice])
        buffer = new_buffer(shape.rows, shape.cols, model::holds_statistics(slice), shape.dtype);
    }
  }

  Ref slice_ref(const SliceRange& range, Part direction) const {
    return {direction == kForward ? Space::Slice : Space::SliceGradient,
            range.slice,
            {{0, slices_.at(range.slice)[kForward].rows}, range.cols}};
  }

  // From here on, refs are those of `unit`.
  void enter(const Unit& unit) {
    unit_ = &unit;
    buffers_.clear();
    for (const auto& [box, dtype] : unit.buffers) {
      const bool packed = dtype || is_communicated(unit, static_cast<int>(buffers_.size()));
      buffers_.push_back(new_buffer(box.rows.size(), box.cols.size(), packed, dtype.value_or(plan_.execution.dtype)));
    }
  }

  void add_unit(const Unit& unit, bool training, StageOps& ops) {
    const auto begin = [&](Part part) {
      part_ = part == kWeightGradient && !defers_weights() ? kBackward : part;
      unit_ops_ = &ops.passes.at(part).emplace_back();
    };
    enter(unit);
    begin(kForward);
    for (const Phase& phase : unit.forward) {
      if (training || !phase.training_only) add_forward(phase, ops.passes[kForward]);
    }
    if (!training) return;
    begin(kBackward);
    for (const Phase& phase : unit.backward) unit_ops_->ops.push_back(add(phase));
    begin(kWeightGradient);
    for (const Phase& phase : unit.weight_gradient) unit_ops_->ops.push_back(add(phase));
  }

  Operand weight(int index, Region region) {
    const model::Weight& weight = unit_->weights[index];
    const Holdings& holdings = plan_.holdings_of(rank_);
    const auto [span, offset] = holdings.weights.at(weight.parts.front().parameter.shape.name);
    const Share& share = shares_.shares[shares_.first_of_span[span]];
    const Range values = Range{0, weight.rows() * weight.cols()}.shifted(offset);
    Operand operand = (region == kWeights ? share.weights(values) : share.gradients(values)).reshaped(weight.cols());
    if (share.is_sharded) {
      const int64_t bytes = device::size_of(operand.dtype);
      const auto [whole, is_new] = whole_spans_.try_emplace({span, region, part_});
      if (is_new) whole->second = program_.add_buffer(holdings.spans[span].values * bytes);
      operand.region = kArena;
      operand.buffer = whole->second;
      operand.offset = offset * bytes;
    }
    const SpanUse use{span, region, operand.buffer};
    if (std::ranges::count(unit_ops_->uses, use) == 0) unit_ops_->uses.push_back(use);
    return operand;
  }

  Operand table(const model::Table& table) {
    auto placed = std::ranges::find_if(tables_, [&](const auto& other) { return other.table.name == table.name; });
    if (placed == tables_.end()) placed = tables_.insert(placed, {table, tables_.empty() ? 0 : tables_.back().end()});
    return placed->operand();
  }

  Operand whole(const Ref& ref) {
    switch (ref.space) {
      case Space::Buffer:
        return buffers_[ref.index];
      case Space::Weight:
        return weight(ref.index, kWeights);
      case Space::WeightGradient:
        return weight(ref.index, kGradients);
      case Space::Slice:
        return slices_.at(ref.index)[kForward];
      case Space::SliceGradient:
        return slices_.at(ref.index)[kBackward];
      case Space::RouterSums:
        return {kSums, -1, kRouterSumsOffset, plan_.model.layers(), ref.width(), ref.width()};
      case Space::StreamSums:
        return norm_sums(plan_, Norm::Stream);
      case Space::Table:
        return table(unit_->tables[ref.index]);
      case Space::Losses:
        return own_losses(plan_, rank_).view({tokens_, {0, 1}});
      default:
        const Region region = ref.space == Space::Tokens      ? kTokens
                              : ref.space == Space::Targets   ? kTargets
                              : ref.space == Space::Positions ? kPositions
                                                              : kCacheRows;
        return {region, -1, 0, tokens_.size(), 1, 1, device::DType::I32};
    }
  }

  std::vector<Operand> placed(const std::vector<Ref>& refs) {
    return transformed(refs, [&](const Ref& ref) { return whole(ref).view(ref.box); });
  }

  int add(Op op) { return program_.add(std::move(op)); }

  Collective among_ranks(model::Collective collective) const {
    switch (collective) {
      case model::Collective::TensorAllReduce:
        return {.kind = Collective::Kind::AllReduce, .group = tensor_group_};
      case model::Collective::TensorAllGather:
        return {.kind = Collective::Kind::AllGather, .group = tensor_group_};
      case model::Collective::TensorReduceScatter:
        return {.kind = Collective::Kind::ReduceScatter, .group = tensor_group_};
      case model::Collective::ContextAllReduce:
        return {.kind = Collective::Kind::AllReduce, .group = plan_.context_groups[rank_]};
      case model::Collective::ContextAllGather:
        return {.kind = Collective::Kind::AllGather, .group = plan_.context_groups[rank_]};
      case model::Collective::ContextReduceScatter:
        return {.kind = Collective::Kind::ReduceScatter, .group = plan_.context_groups[rank_]};
      case model::Collective::ReplicaAllReduce:
        return {.kind = Collective::Kind::AllReduce, .group = plan_.replica_groups[plan_.rank_in_replica(rank_)]};
      case model::Collective::ExpertAllGather:
        return {.kind = Collective::Kind::AllGather, .group = plan_.expert_groups[rank_]};
      case model::Collective::ExpertAllToAll:
        break;
    }
    return {.kind = Collective::Kind::AllToAll, .group = plan_.expert_groups[rank_]};
  }

  int add(const Phase& phase) {
    if (const model::Compute* compute = phase.compute()) return add(Op{phase.name, placed(phase.operands), *compute});
    const auto& [collective, parts] = *phase.communication();
    return add(collective_op(among_ranks(collective), placed(phase.operands), parts));
  }

  // A residual add that is followed by a norm of the same stream becomes part of that norm.
  void add_forward(const Phase& phase, std::vector<UnitOps>& units) {
    const int index = add(phase);
    const model::Compute* compute = phase.compute();
    if (residual_scale_ && compute != nullptr && compute->with_residual) {
      OpList& forward =
          std::find_if(units.rbegin(), units.rend(), [](const UnitOps& unit) { return !unit.ops.empty(); })->ops;
      Op& fused = program_.ops[index];
      const std::vector<Operand>& residual = program_.ops[forward.back()].operands;
      fused.operands.insert(fused.operands.end(), residual.begin(), residual.end());
      fused.work = model::Compute{compute->with_residual(*residual_scale_)};
      forward.pop_back();
    }
    units.back().ops.push_back(index);
    residual_scale_ = compute != nullptr ? compute->residual_scale : std::nullopt;
  }

  // The tokens that this rank has of a route's slices, and so of its message.
  Range rows_of(const Route& route) const { return route.is_of_stream() ? stream_rows_ : tokens_; }

  Ref message_of(const Route& route, Part direction) {
    const auto [message, is_new] = messages_.try_emplace({&route, direction});
    if (is_new) message->second = new_buffer(rows_of(route).size(), route.values_per_token(), true, route.dtype);
    buffers_ = {message->second};
    return {Space::Buffer, 0, {{0, rows_of(route).size()}, {0, route.values_per_token()}}};
  }

  bool is_on_own_ranks(int stage) const { return plan_.stages[stage].pipeline_rank == stage_.pipeline_rank; }
  Range own_tokens() const { return member_rows(tokens_.size(), stage_.ranks.size(), tensor_rank_); }

  OpList messages(const Route& route, const Ref& message, Collective::Kind kind, int other_stage) {
    const Range peers = plan_.stages[other_stage].ranks.shifted(rank_ - plan_.rank_in_replica(rank_));
    OpList ops;
    for (int64_t peer = peers.begin; peer < peers.end && !is_on_own_ranks(other_stage); ++peer) {
      const Range rows = intersect(own_tokens(), member_rows(tokens_.size(), peers.size(), peer - peers.begin));
      if (!rows.empty())
        ops.push_back(add(collective_op({kind, static_cast<int>(peer)},
                                        placed({message.rows(rows.shifted(-rows_of(route).begin))}))));
    }
    return ops;
  }

  // Calls visit(part of the slice, its columns in the message) for each range of the route, or for each part of those
  // that this tensor-parallel rank owns.
  template <typename Visit>
  void for_each_range(const Route& route, Part direction, const Ref& message, bool owned, const Visit& visit) const {
    Range cols;
    for (const SliceRange& range : route.ranges) {
      cols = {cols.end, cols.end + range.cols.size()};
      const model::Split split =
          owned ? splits_.at(range.slice) : model::Split{range.cols.size(), {0, range.cols.size()}};
      for (int64_t first = 0; first < cols.size() && !split.owned.empty(); first += split.period) {
        const Range part = split.owned.shifted(first);
        visit(slice_ref(range, direction).cols(part), message.cols(cols).cols(part));
      }
    }
  }

  // Between pipeline ranks, a split slice is summed before it leaves: of its values only the owners' count, and only
  // they take its gradient.
  bool is_assembled(const Route& route, int other) const {
    return route.split && tensor_group_ >= 0 && !is_on_own_ranks(other);
  }

  TransferOps departure(const Route& route, Part direction, int to) {
    const Ref message = message_of(route, direction);
    TransferOps ops{.messages = messages(route, message, Collective::Kind::Send, to)};
    const bool assembled = is_assembled(route, to);
    const bool owned = assembled && direction == kForward;
    const Range rows =
        is_on_own_ranks(to) || assembled ? message.box.rows : own_tokens().shifted(-rows_of(route).begin);
    if (rows.empty()) return ops;
    if (owned) ops.pack.push_back(add(model::zero_phase(message)));
    for_each_range(route, direction, message, owned, [&](const Ref& slice, const Ref& packed) {
      ops.pack.push_back(add(model::copy_phase(packed.rows(rows), slice.rows(rows))));
    });
    if (assembled) ops.pack.push_back(add(model::communication(model::Collective::TensorAllReduce, message)));
    return ops;
  }

  TransferOps arrival(const Route& route, Part direction, int from) {
    const Ref message = message_of(route, direction);
    TransferOps ops{.messages = messages(route, message, Collective::Kind::Receive, from)};
    if (tensor_group_ >= 0 && rows_of(route) == tokens_ && !is_on_own_ranks(from))
      ops.unpack.push_back(add(model::communication(model::Collective::TensorAllGather, message)));
    const bool adds = route.adds(direction == kForward);
    const bool owned = is_assembled(route, from) && direction == kBackward;
    for_each_range(route, direction, message, owned, [&](const Ref& slice, const Ref& packed) {
      ops.unpack.push_back(add(adds ? model::add_phase(slice, packed) : model::copy_phase(slice, packed)));
    });
    return ops;
  }

  const Plan& plan_;
  int rank_;
  const Shares& shares_;
  int index_;
  const Stage& stage_;
  int64_t tensor_rank_;
  int tensor_group_;
  Range tokens_;
  Range stream_rows_;
  Program& program_;
  std::vector<PlacedTable>& tables_;
  Messages& messages_;

  std::map<int, std::array<Operand, 2>> slices_;  // Value and gradient.
  std::map<int, model::Split> splits_;
  std::optional<float> residual_scale_;                       // Of the last forward phase.
  std::map<std::tuple<int, Region, Part>, int> whole_spans_;  // The buffers of sharded ones.
  const Unit* unit_ = nullptr;
  Part part_ = kForward;
  UnitOps* unit_ops_ = nullptr;
  std::vector<Operand> buffers_;  // What Space::Buffer means for the phases being added.
};

}  // namespace

std::map<int, StageOps> add_stage_ops(const Plan& plan, int rank, const Shares& shares, bool training, Program& program,
                                      std::vector<PlacedTable>& tables) {
  std::map<int, StageOps> stages;
  Messages messages;
  for (int stage = 0; stage < std::ssize(plan.stages); ++stage) {
    if (!plan.stages[stage].ranks.contains(plan.rank_in_replica(rank))) continue;
    stages[stage] = StageBuilder(plan, rank, shares, stage, program, tables, messages).build(training);
  }
  return stages;
}

}  // namespace cinch::parallel
