#include "model/layers/pointwise.h"

#include "device/residual.h"
#include "model/layers/linear.h"

namespace cinch::model {
namespace {

using device::Nonlinearity;

Nonlinearity nonlinearity_named(const std::string& name) {
  const std::map<std::string, Nonlinearity> all{{"relu", Nonlinearity::Relu},
                                                {"gelu", Nonlinearity::Gelu},
                                                {"tanh", Nonlinearity::Tanh},
                                                {"silu", Nonlinearity::Silu},
                                                {"linear", Nonlinearity::Linear}};
  return all.at(name);
}

// An op of device/residual.h whose fields are `settings`, and then two tensors.
template <typename Op>
Phase row_phase(const char* name, const Ref& first, const Ref& second, auto... settings) {
  const auto run = [=](const Pass& pass, auto... tensors) { pass.stream.residual({Op{settings..., tensors...}}); };
  return phase(name, run, first, second);
}

}  // namespace

void add_bias(Unit& unit, const Activation& bias, const Activation& x) {
  unit.forward.push_back(row_phase<device::AddBias>("add_bias", x.value, bias.value));
  unit.prepend_backward(row_phase<device::BiasGradient>("bias_gradient", bias.gradient, x.gradient));
}

void add_output_bias(Unit& unit, const Parameter& bias, const Activation& x) {
  add_bias(unit, unit.weight(replicated(bias)), {x.value, unit.stream_rows(x.gradient)});
  if (unit.placement.tensor_rank > 0) unit.forward.pop_back();
}

Activation add_activation(Unit& unit, const std::string& name, const Ref& x) {
  const bool gated = name == "swiglu";
  const Ref dy = unit.buffer(gated ? x.width() / 2 : x.width());
  const Ref y = unit.buffer(dy.width());
  if (gated) {
    unit.forward.push_back(phase("swiglu", &device::Stream::swiglu, y, x));
    unit.prepend_backward(phase("swiglu_backward", &device::Stream::swiglu_backward, x, dy));
    return {y, dy, dy};
  }
  const Nonlinearity function = nonlinearity_named(name);
  unit.forward.push_back(row_phase<device::Activate>("activate", y, x, function));
  unit.prepend_backward(row_phase<device::ActivateBackward>("activate_backward", dy, x, function));
  return {y, dy, dy};
}

}  // namespace cinch::model
