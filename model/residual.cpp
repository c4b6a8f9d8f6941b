#include "model/residual.h"

#include "model/linear.h"

namespace cinch::model {
namespace {

using device::Tensor;

Phase norm_phase(float eps, const Ref& out, const Ref& kept, const Ref& scales, const Ref& in, const Ref& gain) {
  const auto fused = [eps](float scale) -> decltype(Phase::run) {
    return [=](const Pass& pass, std::span<const Tensor> t) {
      const bool adds = t.size() > 5;
      pass.stream.rms_norm({t[0], t[1], t[2], t[3], t[4], eps, adds ? t[5] : Tensor{}, adds ? t[6] : Tensor{}, scale});
    };
  };
  return {.operands = {out, kept, scales, in, gain}, .run = fused(0), .with_residual = fused};
}

// What a norm keeps, from which its output can be had again.
struct Normed {
  Ref values, gain;
};

// `out` may be `in`. Otherwise backward adds to the gradient of `in`, and turns that of `out` into its value.
Normed add_norm(Unit& unit, const Parameter& parameter, double eps, const Activation& in, const Activation& out) {
  const Activation weight = unit.weight(replicated(parameter));
  const Ref kept = unit.buffer(in.value.width());
  const Ref scales = unit.statistics(1);
  unit.forward.push_back(norm_phase(static_cast<float>(eps), out.value, kept, scales, in.value, weight.value));
  unit.prepend_backward(phase(
      [](const Pass& pass, Tensor dx, Tensor dy, Tensor dgain, Tensor normed, Tensor rstd, Tensor gain) {
        pass.stream.rms_norm_backward({dx, dy, dgain, normed, rstd, gain});
      },
      in.gradient, out.gradient, weight.gradient, kept, scales, weight.value));
  return {kept, weight.value};
}

}  // namespace

void add_residual(Unit& unit, const ModelSettings& model, const Parameter& gain, bool recompute, const Branch& branch) {
  const int64_t width = gain.shape.dims[0];
  const Activation stream = unit.slice(kStream, {0, width}, Access::Update);
  const Ref din = unit.buffer(width);
  const Activation in{unit.buffer(width), din, din};
  const Activation out{.value = unit.buffer(width), .gradient = unit.buffer(width)};
  const auto scale = static_cast<float>(model.scaling.residual_mult);

  const Normed normed = add_norm(unit, gain, model.norm_eps, stream, in);
  unit.sum_backward(in.gradient);
  const auto first_of_branch = std::ssize(unit.forward);
  branch(in, out);
  std::vector<Phase> again{
      phase([](const Pass& pass, Tensor y, Tensor x, Tensor g) { pass.stream.apply_gain(y, x, g); }, in.value,
            normed.values, normed.gain)};
  again.insert(again.end(), unit.forward.begin() + first_of_branch, unit.forward.end());
  unit.sum_forward(out.value);
  unit.forward.push_back(add_phase(stream.value, out.value, scale));
  unit.forward.back().residual_scale = scale;
  unit.prepend_backward(copy_phase(out.gradient, stream.gradient, scale));
  if (recompute) unit.recompute(std::move(again), normed.values);
}

void add_final_norm(Unit& unit, const ModelSettings& model, const Parameter& gain) {
  const Activation stream = unit.slice(kStream, {0, gain.shape.dims[0]}, Access::Update);
  add_norm(unit, gain, model.norm_eps, stream, stream);
}

}  // namespace cinch::model
