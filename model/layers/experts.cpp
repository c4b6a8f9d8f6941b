#include "model/layers/experts.h"

#include <algorithm>
#include <numeric>

#include "model/layers/expert_loads.h"
#include "model/layers/linear.h"
#include "model/layers/mlp.h"

namespace cinch::model {
namespace {

using device::Tensor;
using Phases = std::vector<Phase>;

void append(Phases& to, const Phases& more) { to.insert(to.end(), more.begin(), more.end()); }

Phase dispatch_phase(const Ref& rows, const Ref& x, const Ref& slots) {
  return phase("dispatch", &device::Stream::dispatch, rows, x, slots);
}

// The experts of one wave, on as many rows as a micro-batch gives them.
struct Wave {
  ExpertLoads loads;
  Ref counts;
  Activation gate_up_weight, down_weight;  // Stacked by expert.

  Phase matmul_phase(const device::Matmul& form, const Ref& out, const Ref& a, const Ref& b) const {
    return phase(
        "grouped_matmul",
        [form, own = loads](const Pass& pass, Tensor result, Tensor left, Tensor right, Tensor known) {
          const Tensor columns =
              own.multiplies_by_device_counts(pass) ? known.col_range(own.wave_of(own.expert_rank)) : Tensor{};
          pass.stream.grouped_matmul({form.on(result, left, right), own.rows(pass, known), columns});
        },
        out, a, b, counts);
  }
  Phase forward(const Ref& out, const Ref& in, const Activation& weight) const {
    return as_linear(matmul_phase({.transpose_b = true}, out, in, weight.value));
  }
  Phase input_gradient(const Ref& din, const Ref& dout, const Activation& weight) const {
    return matmul_phase({}, din, dout, weight.value);
  }
  Phase weight_gradient(const Ref& in, const Ref& dout, const Activation& weight) const {
    return matmul_phase({.transpose_a = true, .accumulate = true}, weight.gradient, dout, in);
  }

  // Backward works in place: gate_up turns into its gradient, and the gradient of hidden into hidden.
  Phase swiglu(const Ref& hidden, const Ref& gate_up, bool backward) const {
    return phase(
        backward ? "swiglu_backward" : "swiglu",
        [backward, own = loads](const Pass& pass, Tensor y, Tensor x, Tensor known) {
          const std::vector<int64_t> rows = own.rows(pass, known);
          // A warm-up must launch the kernel, also where its even counts leave these experts no row.
          const int64_t least = pass.read_backs == nullptr ? 1 : 0;
          const Range used{0, std::max(least, std::accumulate(rows.begin(), rows.end(), int64_t{0}))};
          backward ? pass.stream.swiglu_backward(x.row_range(used), y.row_range(used))
                   : pass.stream.swiglu(y.row_range(used), x.row_range(used));
        },
        hidden, gate_up, counts);
  }

  Phase all_to_all(const Ref& to, const Ref& from, bool is_combine) const {
    const auto parts = [is_combine, own = loads](const Pass& pass, std::span<const Tensor> t,
                                                 std::vector<device::AllToAllPart>& listed) {
      own.list_parts(pass, t[2], t[is_combine ? 0 : 1], t[is_combine ? 1 : 0], is_combine, listed);
    };
    return {"all_to_all", {to, from, counts}, Communication<Collective>{Collective::ExpertAllToAll, parts}};
  }
};

// Builds an expert layer. Forward phases go straight to the unit; backward ones are gathered in their own order.
class Builder {
 public:
  Builder(Unit& unit, const ModelSettings& model, int64_t layer, const Activation& in)
      : unit_(unit),
        model_(model),
        layer_(layer),
        width_(model.widths[layer]),
        inner_(
            round_up(unit.placement.part_of(model.inners[layer]).size(), unit.placement.execution.extent_multiple())),
        loads_{.experts = model.experts,
               .assignments = unit.placement.tokens * model.top_k,
               .expert_rank = unit.placement.expert_rank,
               .expert_size = unit.placement.expert_size,
               .dtype = unit.placement.execution.dtype,
               .is_aligned = width_ % 8 == 0 && inner_ % 8 == 0},
        in_(in),
        // Every rank of a tensor group routes alike, and has a term of the router's gradient, as of the output.
        router_{unit.weight({{whole_of(matrix("gate", model.experts, width_, Role::Router))}}),
                in,
                {.value = unit.statistics(model.experts), .gradient = unit.buffer(model.experts)}},
        choices_(unit.indices(model.top_k)),
        weights_(unit.statistics(model.top_k)),
        slots_(unit.indices(model.top_k)),
        counts_(unit.statistics(model.experts, loads_.expert_size)),
        balance_(runs() > 1 || is_balanced_with_others() ? unit.statistics(model.experts, runs()) : own_counts()) {
    declare_experts();
  }

  Hidden build(const Activation& out) {
    const Ref rows = local_rows();
    const Ref outputs = local_rows();  // Backward turns them into their gradient.
    const Ref drows = local_rows();
    const Ref dweights = unit_.statistics(model_.top_k);
    add_routing(rows);
    backward_.push_back(phase("combine_backward", &device::Stream::combine_backward, outputs, dweights, out.gradient,
                              slots_, weights_));
    loads_.expert_size == 1 ? add_local(rows, outputs, drows) : add_expert_parallel(rows, outputs, drows);
    unit_.forward.push_back(phase("combine", &device::Stream::combine, out.value, outputs, slots_, weights_));

    backward_.push_back(routing_backward(dweights));
    backward_.push_back(phase(
        "combine", [](const Pass& pass, Tensor dx, Tensor dy, Tensor slots) { pass.stream.combine(dx, dy, slots, {}); },
        in_.gradient, drows, slots_));
    backward_.push_back(router_.input_gradient(true));
    unit_.backward.insert(unit_.backward.begin(), backward_.begin(), backward_.end());
    unit_.weight_gradient.push_back(router_.weight_gradient());
    unit_.flops +=
        2 * width_ * (model_.experts + 3 * model_.top_k * unit_.placement.part_of(model_.inners[layer_]).size());
    return {hidden_, counts_};
  }

 private:
  Parameter matrix(const std::string& name, int64_t out, int64_t in, Role role) const {
    return model_.scaling.matrix(fmt::format("{}mlp.{}.weight", layer_prefix(layer_), name), out, in, role,
                                 model_.branch_shape(BranchType::Mlp, layer_));
  }
  // Of tokens, each with a router loss of its own.
  int64_t runs() const { return model_.balance_over_micro_batch ? 1 : unit_.placement.sequences(); }
  bool is_balanced_with_others() const { return model_.balance_over_replicas || unit_.placement.context_size > 1; }
  // Of the micro-batch's tokens, over which the router's loss is a mean.
  float share() const {
    const Placement& placement = unit_.placement;
    return static_cast<float>(placement.tokens) / static_cast<float>(placement.sequences() * placement.sequence);
  }
  Ref own_counts() const { return counts_.rows({loads_.expert_rank, loads_.expert_rank + 1}); }
  Ref local_rows() { return unit_.buffer(width_, loads_.assignments); }

  // Zeros in the padding give zero hidden values and get zero gradients, so they stay zero.
  void declare_experts() {
    const int64_t inner = model_.inners[layer_];
    const Range mine = unit_.placement.part_of(inner);
    const int64_t multiple = unit_.placement.execution.extent_multiple();
    Weight gate_up{.of_experts = true, .row_multiple = multiple};
    Weight down{.of_experts = true, .col_multiple = multiple};
    // The planner does this for thousands of experts in each of hundreds of placements.
    const Range held = loads_.held_by(loads_.expert_rank);
    const BranchShape branch = model_.branch_shape(BranchType::Mlp, layer_);
    const std::string prefix = layer_prefix(layer_) + "mlp.experts.";
    gate_up.parts.reserve(2 * held.size());
    down.parts.reserve(held.size());
    for (int64_t expert = held.begin; expert < held.end; ++expert) {
      const auto own = [&](const char* name, int64_t out, int64_t in, Role role) {
        Parameter parameter =
            model_.scaling.matrix(fmt::format("{}{}.{}_proj.weight", prefix, expert, name), out, in, role, branch);
        parameter.expert = static_cast<int>(expert);
        return parameter;
      };
      gate_up.parts.push_back({own("gate", inner, width_, Role::MlpGate), {mine, {0, width_}}});
      gate_up.parts.push_back({own("up", inner, width_, Role::MlpUp), {mine, {0, width_}}});
      down.parts.push_back({own("down", width_, inner, Role::MlpDown), {{0, width_}, mine}});
    }
    gate_up_weight_ = unit_.weight(std::move(gate_up));
    down_weight_ = unit_.weight(std::move(down));
  }

  // In f32, as its steps are small. The update moves it, by the step's loads.
  Ref declare_bias() {
    const Parameter bias{.shape = {layer_prefix(layer_) + "mlp.gate.bias", {model_.experts}},
                         .init_scale = 0,
                         .decay = Decay::Never,
                         .role = Role::RouterBias};
    return unit_.weight({.parts = {whole_of(bias)}, .replicated = true, .is_wide = true}).value;
  }

  Wave wave(int index, int count) const {
    ExpertLoads loads = loads_;
    loads.waves = count;
    loads.wave = index;
    const Range own = loads.wave_of(loads.expert_rank).shifted(-loads.held_by(loads.expert_rank).begin);
    return {loads, counts_, gate_up_weight_.rows(own.scaled(2 * inner_)), down_weight_.rows(own.scaled(width_))};
  }

  // If the host needs the counts, it waits for them last, so that the device has all the rest queued by then.
  void add_routing(const Ref& rows) {
    Phases& forward = unit_.forward;
    const Ref logits = router_.out.value;
    forward.push_back(router_.forward());
    std::vector<Ref> operands{own_counts(), logits, choices_, weights_, slots_, balance_};
    if (model_.bias_rate) operands.push_back(declare_bias());
    forward.push_back(list_phase("route", std::move(operands),
                                 [normalizes = model_.normalizes_top_k](const Pass& pass, std::span<const Tensor> t) {
                                   pass.stream.route({t[1], t[2], t[3], t[4], t[0], t[5].rows > 1 ? t[5] : Tensor{},
                                                      t.size() > 6 ? t[6] : Tensor{}, normalizes});
                                 }));
    std::get<Compute>(forward.back().work).sizes_collectives = true;
    if (loads_.expert_size > 1) forward.push_back(communication(Collective::ExpertAllGather, counts_));
    if (is_balanced_with_others()) {
      if (runs() == 1) forward.push_back(for_training(copy_phase(balance_, own_counts())));
      const Collective sum = model_.balance_over_replicas ? Collective::ReplicaAllReduce : Collective::ContextAllReduce;
      forward.push_back(for_training(communication(sum, balance_)));
    }
    const Ref sums{Ref::Space::RouterSums, 0, {{layer_, layer_ + 1}, {0, device::kRouterSums + model_.experts}}};
    if (unit_.placement.tensor_rank == 0) {
      forward.push_back(for_training(phase(
          "router_statistics",
          [share = share()](const Pass& pass, Tensor to, Tensor x, Tensor e, Tensor w, Tensor slots, Tensor n,
                            Tensor balance) {
            pass.stream.router_statistics(
                to, {.logits = x, .experts = e, .weights = w, .slots = slots, .counts = n, .share = share}, balance);
          },
          sums, logits, choices_, weights_, slots_, own_counts(), balance_)));
    }
    forward.push_back(dispatch_phase(rows, in_.value, slots_));
    forward.push_back(phase(
        "read_back",
        [own = loads_](const Pass& pass, Tensor counts) {
          if (own.reads_back(pass)) pass.read_back(counts);
        },
        counts_));
    std::get<Compute>(forward.back().work).sizes_collectives = true;
  }

  Phase routing_backward(const Ref& dweights) const {
    const auto weight = static_cast<float>(unit_.placement.tensor_rank == 0 ? model_.aux_weight * share() : 0);
    return phase(
        "route_backward",
        [weight, normalizes = model_.normalizes_top_k](const Pass& pass, Tensor dx, Tensor dw, Tensor x, Tensor e,
                                                       Tensor w, Tensor balance) {
          pass.stream.route_backward({.logits = x, .experts = e, .weights = w, .normalizes = normalizes}, balance, dx,
                                     dw, weight * pass.mean_scale);
        },
        router_.out.gradient, dweights, router_.out.value, choices_, weights_, balance_);
  }

  // All experts are here. The sorted inputs are cheaper to make again than to keep.
  void add_local(const Ref& rows, const Ref& outputs, const Ref& drows) {
    const Wave all = wave(0, 1);
    const Ref gate_up = unit_.buffer(2 * inner_, loads_.assignments);
    hidden_ = unit_.buffer(inner_, loads_.assignments);
    const Ref dhidden = unit_.buffer(inner_, loads_.assignments);
    const Ref again = local_rows();
    append(unit_.forward, {all.forward(gate_up, rows, all.gate_up_weight), all.swiglu(hidden_, gate_up, false),
                           all.forward(outputs, hidden_, all.down_weight)});
    append(backward_, {all.input_gradient(dhidden, outputs, all.down_weight), all.swiglu(dhidden, gate_up, true),
                       all.input_gradient(drows, gate_up, all.gate_up_weight)});
    append(unit_.weight_gradient,
           {all.weight_gradient(dhidden, outputs, all.down_weight), dispatch_phase(again, in_.saved, slots_),
            all.weight_gradient(again, gate_up, all.gate_up_weight)});
  }

  // Every rank's tokens may come here, in every layer. So that this worst case is held only once, nothing outlives
  // the pass on the experts' rank: backward sends the inputs again, repeats the first matmul, and cannot defer its
  // weights.
  void add_expert_parallel(const Ref& rows, const Ref& outputs, const Ref& drows) {
    const int waves = model_.experts >= 2 * loads_.expert_size ? 2 : 1;
    const Ref again = local_rows();
    backward_.push_back(dispatch_phase(again, in_.value, slots_));
    Phases forward;
    Phases backward;
    for (int index = 0; index < waves; ++index) {
      const Wave own = wave(index, waves);
      const int64_t most = loads_.expert_size * unit_.placement.most_tokens() *
                           std::min(model_.top_k, own.loads.wave_of(loads_.expert_rank).size());
      const Ref x = unit_.buffer(width_, most);  // And then the outputs.
      const Ref gate_up = unit_.buffer(2 * inner_, most);
      const Ref hidden = unit_.buffer(inner_, most);
      unit_.forward.push_back(own.all_to_all(x, rows, false));
      append(forward, {own.forward(gate_up, x, own.gate_up_weight), own.swiglu(hidden, gate_up, false),
                       own.forward(x, hidden, own.down_weight), own.all_to_all(outputs, x, true)});

      const Ref x_again = unit_.buffer(width_, most);
      const Ref dy = unit_.buffer(width_, most);  // And then the gradient of x.
      const Ref dgate_up = unit_.buffer(2 * inner_, most);
      const Ref dhidden = unit_.buffer(inner_, most);
      append(backward_, {own.all_to_all(x_again, again, false), own.all_to_all(dy, outputs, false)});
      append(backward,
             {own.forward(dgate_up, x_again, own.gate_up_weight), own.input_gradient(dhidden, dy, own.down_weight),
              own.swiglu(dhidden, dgate_up, true), own.weight_gradient(dhidden, dy, own.down_weight),
              own.input_gradient(dy, dgate_up, own.gate_up_weight), own.all_to_all(drows, dy, true),
              own.weight_gradient(x_again, dgate_up, own.gate_up_weight)});
    }
    append(unit_.forward, forward);
    append(backward_, backward);
  }

  Unit& unit_;
  const ModelSettings& model_;
  int64_t layer_;
  int64_t width_;
  int64_t inner_;  // This tensor-parallel rank's, padded.
  ExpertLoads loads_;
  Activation in_;
  Linear router_;
  Ref choices_, weights_, slots_, counts_, balance_;
  Ref hidden_;  // Only with all experts on this rank.
  Activation gate_up_weight_, down_weight_;
  Phases backward_;
};

}  // namespace

Hidden add_experts(Unit& unit, const ModelSettings& model, int64_t layer, const Activation& in, const Activation& out) {
  if (model.shared_experts == 0) return Builder(unit, model, layer, in).build(out);
  const Activation shared_in{in.value, unit.buffer(in.value.width()), in.saved};
  const Activation shared_out{.value = unit.buffer(out.value.width()), .gradient = out.gradient};
  unit.prepend_backward(add_phase(in.gradient, shared_in.gradient));
  const Hidden hidden = Builder(unit, model, layer, in).build(out);
  add_shared_experts(unit, model, layer, shared_in, shared_out);
  unit.forward.push_back(add_phase(out.value, shared_out.value));
  return hidden;
}

}  // namespace cinch::model
