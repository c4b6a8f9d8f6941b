#include "parallel/plan/update.h"

#include <cstddef>

#include "device/residual.h"
#include "parallel/plan/bucket_actions.h"
#include "parallel/plan/muon.h"

namespace cinch::parallel {
namespace {

using device::Tensor;
using model::Pass;
using Tensors = std::span<const Tensor>;

Operand agreed(size_t offset) { return {kSums, -1, static_cast<int64_t>(offset), 1, 1, 1}; }

Op sum_op(const char* name, void (device::Stream::*sum)(Tensor, Tensor), size_t offset, const Operand& values) {
  return {name, {agreed(offset), values}, *model::phase(name, sum, model::Ref{}, model::Ref{}).compute()};
}

// Neighbouring values that have one rule, and so take one op.
struct RuleRun {
  const Share* share = nullptr;
  Range values;
  optim::Rule rule;
};

// Those of `range` of its bucket.
Range values_of(const Bucket::Piece& piece, Range range) {
  return intersect(range, Range{0, piece.box.rows.size() * piece.stride}.shifted(piece.offset));
}

// A frozen tensor that shares its matmul with a trained one has got a gradient too, which must count for nothing.
void clear_frozen_gradients(const Plan& plan, const Share& share, Program& program) {
  for (const Bucket::Piece& piece : share.bucket->pieces) {
    const Range values = values_of(piece, share.updated);
    if (!values.empty() && plan.optimizer.freezes(plan.parameters[piece.parameter]))
      program.append(zero_op(share.gradients(values)));
  }
}

void add_layer_norms(const Plan& plan, const Share& share, Program& program) {
  const auto kernel = [](const Pass& pass, Tensors t) {
    if (pass.takes_norms) pass.stream.sum_squares(t[0], t[1]);
  };
  for (const Bucket::Piece& piece : share.bucket->pieces) {
    const Range values = values_of(piece, share.owned);
    if (values.empty()) continue;
    const Parameter& parameter = plan.parameters[piece.parameter];
    const int64_t part =
        parameter.layer >= 0 ? parameter.layer : plan.model.layers() + (parameter.role == Role::Embedding ? 0 : 1);
    const auto add = [&](Norm norm, const Operand& x) {
      program.append(
          {"layer_norms", {norm_sums(plan, norm).view({{0, 1}, {part, part + 1}}), x}, model::Compute{kernel}});
    };
    add(Norm::Weights, share.master(values));
    if (!share.bucket->kind.is_frozen) add(Norm::Gradients, share.gradients(values));
  }
}

void add_norms(const Plan& plan, const Shares& shares, Program& program) {
  for (const Share& share : shares.shares) {
    const bool has_gradients = !share.bucket->kind.is_frozen;
    if (has_gradients) clear_frozen_gradients(plan, share, program);
    if (plan.execution.norms) add_layer_norms(plan, share, program);
    if (!has_gradients || share.owned.empty()) continue;
    program.append(sum_op("sum_squares", &device::Stream::sum_squares, offsetof(Agreement, squared_norm),
                          share.gradients(share.owned)));
  }
}

std::vector<RuleRun> rule_runs(const Plan& plan, const Shares& shares) {
  std::vector<RuleRun> runs;
  for (const Share& share : shares.shares) {
    if (share.bucket->kind.is_frozen) continue;
    for (const Bucket::Piece& piece : share.bucket->pieces) {
      const Range values = values_of(piece, share.updated);
      if (values.empty()) continue;
      const optim::Rule rule = optim::rule_for(plan.optimizer, plan.parameters[piece.parameter]);
      if (runs.empty() || runs.back().share != &share || runs.back().rule != rule)
        runs.push_back({&share, values, rule});
      runs.back().values.end = values.end;
    }
  }
  return runs;
}

// Calls step(pass, weights).
template <typename Step>
Op step_op(const char* name, const RuleRun& run, const Step& step) {
  const Share& share = *run.share;
  std::vector<Operand> operands{share.master(run.values), share.gradients(run.values), share.weights(run.values),
                                agreed(offsetof(Agreement, squared_norm))};
  for (int64_t state = 0; state < share.states - (share.has_master() ? 1 : 0); ++state)
    operands.push_back(share.state(state, run.values));
  const auto kernel = [step, rounds = share.has_master()](const Pass& pass, Tensors t) {
    step(pass, optim::Trainable{t[0], t[1], rounds ? t[2] : Tensor{}, t[3], t.subspan(4)});
  };
  return {name, std::move(operands), model::Compute{kernel}};
}

// A router's bias has a zero gradient, so the optimizer leaves it alone. It goes by the loads that all ranks have
// summed.
void add_router_bias_steps(const Plan& plan, const Shares& shares, Program& program) {
  const int64_t experts = plan.model.experts;
  for (const Block& block : blocks_of(plan, shares)) {
    const Parameter& parameter = plan.parameters[block.parameter];
    if (parameter.role != Role::RouterBias || plan.optimizer.freezes(parameter)) continue;
    const int64_t before = parameter.layer * (device::kRouterSums + experts) + device::kRouterSums;
    const Operand loads{kSums, -1, kRouterSumsOffset + before * device::kF32Bytes, 1, experts, experts};
    const auto kernel = [first = block.box.cols.begin, rate = static_cast<float>(*plan.model.bias_rate)](
                            const Pass& pass, Tensors t) {
      pass.stream.residual({device::BalanceExperts{t[0], t[1], t[2], first, rate}});
    };
    program.append(
        {"balance_experts",
         {shares.shares[block.share].master(block.values()), loads, agreed(offsetof(Agreement, squared_norm))},
         model::Compute{kernel}});
  }
}

}  // namespace

Program update_program(const Plan& plan, int rank, const Shares& shares) {
  Program program;
  if (has_losses(plan, rank)) {
    const Operand losses = own_losses(plan, rank);
    program.append(
        sum_op("sum_losses", &device::Stream::sum_values, offsetof(Agreement, loss), losses.reshaped(losses.rows)));
  }
  add_norms(plan, shares, program);
  program.append(collective_op({distributed::Collective::Kind::AllReduce, -1, plan.everyone}, {sums_operand(plan)}));

  const std::vector<RuleRun> runs = rule_runs(plan, shares);
  for (const RuleRun& run : runs) {
    program.append(
        step_op("step", run, [settings = plan.optimizer, rule = run.rule](const Pass& pass, const auto& weights) {
          optim::take_step(pass.stream, settings, rule, weights, pass.lr, pass.update);
        }));
  }
  if (plan.model.bias_rate) add_router_bias_steps(plan, shares, program);
  const auto rounds_begin = std::ssize(program.actions);
  add_muon_rounds(plan, rank, shares, program);
  // Where all who keep a slice take its step, each has only its own part of the results.
  for (const Share* share : in_bucket_order(shares)) {
    if (share->bucket->kind.for_muon && !plan.layout.shard_optimizer)
      program.append(copy_group_op(plan, rank, *share, distributed::Collective::Kind::AllGather, kGradients));
  }
  const Range rounds{rounds_begin, std::ssize(program.actions)};
  for (const RuleRun& run : runs) {
    if (!run.share->bucket->kind.for_muon) continue;
    program.append(step_op("muon_step", run, [rule = run.rule](const Pass& pass, const auto& weights) {
      optim::finish_muon_step(pass.stream, rule, weights, pass.lr);
    }));
  }
  for (int64_t at = 0; at < std::ssize(program.actions); ++at)
    program.actions[at].event = rounds.contains(at) ? Action::kMuon : Action::kUpdate;
  return program;
}

}  // namespace cinch::parallel
