#include "model/residual/parts.h"

#include "model/layers/linear.h"

namespace cinch::model {
namespace {

using device::Tensor;

Phase norm_phase(const Norm& norm, const Ref& out, const Ref& kept, const Ref& scales, const Ref& in) {
  const auto fused = [eps = static_cast<float>(norm.eps), boost = static_cast<float>(norm.boost),
                      centered = norm.centered](float scale) -> Kernel {
    return [=](const Pass& pass, std::span<const Tensor> t) {
      const bool adds = t.size() > 5;
      pass.stream.rms_norm(
          {t[0], t[1], t[2], t[3], t[4], eps, adds ? t[5] : Tensor{}, adds ? t[6] : Tensor{}, scale, boost, centered});
    };
  };
  return {
      "rms_norm", {out, kept, scales, in, norm.norm_weight.value}, Compute{.run = fused(0), .with_residual = fused}};
}

// Returns what the norm keeps, which times the norm weight is its output. `out` may be `in`. Otherwise backward adds to
// the gradient of `in`, and turns that of `out` into its value.
Ref add_norm(Unit& unit, const Norm& norm, const Activation& in, const Activation& out) {
  const Ref kept = unit.buffer(in.value.width(), in.value.box.rows.size());
  const Ref scales = unit.statistics(1, in.value.box.rows.size());
  unit.forward.push_back(norm_phase(norm, out.value, kept, scales, in.value));
  unit.prepend_backward(phase(
      "rms_norm_backward",
      [boost = static_cast<float>(norm.boost), centered = norm.centered](
          const Pass& pass, Tensor dx, Tensor dy, Tensor dnorm_weight, Tensor normed, Tensor rstd, Tensor norm_weight) {
        pass.stream.rms_norm_backward({dx, dy, dnorm_weight, normed, rstd, norm_weight, boost, centered});
      },
      in.gradient, out.gradient, norm.norm_weight.gradient, kept, scales, norm.norm_weight.value));
  return kept;
}

// The stream's rows of `in` are set. To recompute, backward runs `again`, which gives the input from `kept`, and then
// the branch.
Activation add_branch(Unit& unit, const Sublayer& sublayer, const Activation& in, const Ref& kept,
                      std::vector<Phase> again) {
  const Activation out{.value = unit.buffer(sublayer.width), .gradient = unit.buffer(sublayer.width)};
  unit.reduce_backward(in.gradient);
  const auto first_of_gather = std::ssize(unit.forward);
  unit.gather_forward(in.value);
  const auto first_again = again.empty() ? std::ssize(unit.forward) : first_of_gather;
  sublayer.branch(in, out, {});
  again.insert(again.end(), unit.forward.begin() + first_again, unit.forward.end());
  unit.reduce_forward(out.value);
  if (sublayer.recompute) unit.recompute(std::move(again), kept);
  unit.gather_backward(out.gradient);
  return unit.stream_rows(out);
}

}  // namespace

Norm norm_with(Unit& unit, const Parameter& norm_weight, double eps) {
  return {unit.weight(replicated(norm_weight)), eps};
}

Norm stream_norm(Unit& unit, const Parameter& norm_weight, double eps) {
  return {unit.stream_weight(norm_weight), eps};
}

void add_norm(Unit& unit, const Norm& norm, const Activation& x) { add_norm(unit, norm, x, x); }

Activation add_normed_branch(Unit& unit, const Sublayer& sublayer, const Norm& norm, const Activation& x) {
  if (sublayer.norm_after) {
    const Activation y = add_bare_branch(unit, sublayer, x);
    add_norm(unit, norm, y);
    return y;
  }
  const Ref din = unit.buffer(sublayer.width);
  const Activation in{unit.buffer(sublayer.width), din, din};
  unit.gather_backward(in.saved);
  const Ref kept = add_norm(unit, norm, x, unit.stream_rows(in));
  if (x.gradient.space == Ref::Space::Buffer) unit.prepend_backward(zero_phase(x.gradient));
  return add_branch(unit, sublayer, in, kept,
                    {phase("apply_norm_weight", &device::Stream::apply_norm_weight, unit.stream_rows(in.value), kept,
                           norm.norm_weight.value)});
}

Activation add_bare_branch(Unit& unit, const Sublayer& sublayer, const Activation& x) {
  const Ref kept = unit.buffer(sublayer.width);
  const Activation in{kept, unit.buffer(sublayer.width), kept};
  add_copy(unit, unit.stream_rows(in), x);
  if (x.gradient.space == Ref::Space::Buffer) unit.prepend_backward(zero_phase(x.gradient));
  return add_branch(unit, sublayer, in, kept, {});
}

void add_update(Unit& unit, const Activation& x, const Activation& y, double scale) {
  const auto factor = static_cast<float>(scale);
  unit.forward.push_back(add_phase(x.value, y.value, factor));
  if (x.value.index == kStream) std::get<Compute>(unit.forward.back().work).residual_scale = factor;
  unit.prepend_backward(copy_phase(y.gradient, x.gradient, factor));
}

void add_copy(Unit& unit, const Activation& to, const Activation& from) {
  unit.forward.push_back(copy_phase(to.value, from.value));
  unit.prepend_backward(add_phase(from.gradient, to.gradient));
}

void scale_init(Unit& unit, const Scaling& scaling, std::initializer_list<Role> roles, double factor) {
  for (Weight& weight : unit.weights) {
    for (auto& [parameter, box] : weight.parts) {
      const bool is_listed = std::ranges::find(roles, parameter.role) != roles.end();
      if (is_listed && !scaling.stds.contains(parameter.shape.name)) parameter.init_scale *= factor;
    }
  }
}

void finish_stream(Unit& unit, const ModelSettings& model, const Parameter& norm_weight) {
  add_norm(unit, stream_norm(unit, norm_weight, model.norm_eps),
           unit.slice(kStream, {0, norm_weight.shape.dims[0]}, Access::Update));
}

}  // namespace cinch::model
