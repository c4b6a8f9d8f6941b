#include "model/layers/pointwise.h"

#include "device/residual.h"

namespace cinch::model {
namespace {

using device::Nonlinearity;
using device::Tensor;

Nonlinearity nonlinearity_named(const std::string& name) {
  const std::map<std::string, Nonlinearity> all{{"relu", Nonlinearity::Relu},
                                                {"gelu", Nonlinearity::Gelu},
                                                {"tanh", Nonlinearity::Tanh},
                                                {"silu", Nonlinearity::Silu},
                                                {"linear", Nonlinearity::Linear}};
  return all.at(name);
}

}  // namespace

void add_bias(Unit& unit, const Activation& bias, const Activation& x, bool adds) {
  if (adds) {
    unit.forward.push_back(phase(
        "add_bias",
        [](const Pass& pass, Tensor y, Tensor b) {
          pass.stream.residual({device::AddBias{y, b}});
        },
        x.value, bias.value));
  }
  unit.prepend_backward(phase(
      "bias_gradient",
      [](const Pass& pass, Tensor db, Tensor dy) {
        pass.stream.residual({device::BiasGradient{db, dy}});
      },
      bias.gradient, x.gradient));
}

Activation add_activation(Unit& unit, const std::string& name, const Ref& x) {
  const bool gated = name == "swiglu";
  const Ref dy = unit.buffer(gated ? x.width() / 2 : x.width());
  const Ref y = unit.buffer(dy.width());
  if (gated) {
    unit.forward.push_back(phase(
        "swiglu", [](const Pass& pass, Tensor out, Tensor in) { pass.stream.swiglu(out, in); }, y, x));
    unit.prepend_backward(phase(
        "swiglu_backward", [](const Pass& pass, Tensor in, Tensor dout) { pass.stream.swiglu_backward(in, dout); }, x,
        dy));
    return {y, dy, dy};
  }
  const Nonlinearity function = nonlinearity_named(name);
  unit.forward.push_back(phase(
      "activate",
      [=](const Pass& pass, Tensor out, Tensor in) {
        pass.stream.residual({device::Activate{function, out, in}});
      },
      y, x));
  unit.prepend_backward(phase(
      "activate_backward",
      [=](const Pass& pass, Tensor in, Tensor dout) {
        pass.stream.residual({device::ActivateBackward{function, dout, in}});
      },
      x, dy));
  return {y, dy, dy};
}

}  // namespace cinch::model
