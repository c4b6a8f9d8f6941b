#include "model/layers/linear.h"

namespace cinch::model {
namespace {

Phase matmul_phase(const device::Matmul& form, const Ref& out, const Ref& a, const Ref& b) {
  const auto run = [form](const Pass& pass, auto... tensors) { pass.stream.matmul(form.on(tensors...)); };
  return phase("matmul", run, out, a, b);
}

}  // namespace

Phase as_linear(Phase matmul) {
  std::get<Compute>(matmul.work).is_linear = true;
  return matmul;
}

std::optional<LinearOperands> linear_of(const Phase& phase) {
  if (phase.compute() == nullptr || !phase.compute()->is_linear) return std::nullopt;
  return LinearOperands{phase.operands[0], phase.operands[1], phase.operands[2]};
}

Phase Linear::forward(bool accumulate) const {
  return as_linear(
      matmul_phase({.transpose_b = true, .scale = scale, .accumulate = accumulate}, out.value, in.value, weight.value));
}

Phase Linear::input_gradient(bool accumulate) const {
  return matmul_phase({.scale = scale, .accumulate = accumulate}, in.gradient, out.gradient, weight.value);
}

Phase Linear::weight_gradient() const {
  return matmul_phase({.transpose_a = true, .scale = scale, .accumulate = true}, weight.gradient, out.gradient,
                      in.saved);
}

void add_linear(Unit& unit, const Linear& linear, int64_t live_inputs) {
  const Range live{0, live_inputs};
  const Range dead{live_inputs, linear.in.value.width()};
  const Linear narrowed{linear.weight.cols(live), linear.in.cols(live), linear.out, linear.scale};
  unit.forward.push_back(narrowed.forward());
  if (!dead.empty()) unit.prepend_backward(zero_phase(linear.in.gradient.cols(dead)));
  unit.prepend_backward(narrowed.input_gradient());
  // In backward's order, so that a branch's input has time to be gathered again.
  unit.weight_gradient.insert(unit.weight_gradient.begin(), narrowed.weight_gradient());
  for (const WeightPart& part : unit.weights[linear.weight.value.index].parts) unit.flops += 2 * part.box.size();
  unit.skipped_flops += 2 * linear.out.value.width() * dead.size();
}

}  // namespace cinch::model
