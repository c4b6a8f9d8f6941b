#include "model/residual.h"

#include "model/linear.h"

namespace cinch::model {
namespace {

using device::Tensor;

// `out` may be `in`. Otherwise backward adds to the gradient of `in`, and turns that of `out` into its value.
void add_norm(Unit& unit, const Parameter& parameter, double eps, const Activation& in, const Activation& out) {
  const Activation weight = unit.weight(replicated(parameter));
  const Ref kept = unit.buffer(in.value.width());
  const Ref scales = unit.buffer(1);
  unit.forward.push_back(phase(
      [eps](const Pass& pass, Tensor y, Tensor normed, Tensor rstd, Tensor x, Tensor gain) {
        pass.stream.rms_norm({y, normed, rstd, x, gain, static_cast<float>(eps)});
      },
      out.value, kept, scales, in.value, weight.value));
  unit.prepend_backward(phase(
      [](const Pass& pass, Tensor dx, Tensor dy, Tensor dgain, Tensor normed, Tensor rstd, Tensor gain) {
        pass.stream.rms_norm_backward({dx, dy, dgain, normed, rstd, gain});
      },
      in.gradient, out.gradient, weight.gradient, kept, scales, weight.value));
}

}  // namespace

void add_residual(Unit& unit, const ModelSettings& model, const Parameter& gain, const Branch& branch) {
  const int64_t width = gain.shape.dims[0];
  const Activation stream = unit.slice(kStream, {0, width}, Access::Update);
  const Ref din = unit.buffer(width);
  const Activation in{unit.buffer(width), din, din};
  const Activation out{.value = unit.buffer(width), .gradient = unit.buffer(width)};
  const auto scale = static_cast<float>(model.scaling.residual_mult);

  add_norm(unit, gain, model.norm_eps, stream, in);
  unit.sum_backward(in.gradient);
  branch(in, out);
  unit.sum_forward(out.value);
  unit.forward.push_back(add_phase(stream.value, out.value, scale));
  unit.prepend_backward(copy_phase(out.gradient, stream.gradient, scale));
}

void add_final_norm(Unit& unit, const ModelSettings& model, const Parameter& gain) {
  const Activation stream = unit.slice(kStream, {0, gain.shape.dims[0]}, Access::Update);
  add_norm(unit, gain, model.norm_eps, stream, stream);
}

}  // namespace cinch::model
