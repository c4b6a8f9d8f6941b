#include "model/layers/mlp.h"

#include "model/layers/linear.h"
#include "model/layers/pointwise.h"

namespace cinch::model {
namespace {

Hidden add_dense(Unit& unit, const ModelSettings& model, int64_t layer, const char* module, int64_t all,
                 const Activation& in, const Activation& out) {
  const int64_t width = model.widths[layer];
  const Range mine = unit.placement.part_of(all);
  const Scaling& scaling = model.scaling;
  const BranchShape shape = model.branch_shape(BranchType::Mlp, layer);
  const std::string prefix = layer_prefix(layer) + module;
  // Zeros in the padding give zero hidden values and get zero gradients, so they stay zero.
  const int64_t multiple = unit.placement.execution.extent_multiple();
  Weight ups{.row_multiple = multiple};
  Weight up_biases;
  const auto stack = [&](const std::string& name, Role role, Role bias_role) {
    ups.parts.push_back(rows_of(scaling.matrix(prefix + name + "weight", all, width, role, shape), mine));
    up_biases.parts.push_back(cols_of(scaling.vector(prefix + name + "bias", all, bias_role, shape), mine));
  };
  if (model.is_gated()) stack("gate_proj.", Role::MlpGate, Role::MlpGateBias);
  stack("up_proj.", Role::MlpUp, Role::MlpUpBias);
  const Activation up_weight = unit.weight(ups);
  const Activation down_weight = unit.weight(
      {.parts = {cols_of(scaling.matrix(prefix + "down_proj.weight", width, all, Role::MlpDown, shape), mine)},
       .col_multiple = multiple});
  const Ref inputs = unit.buffer(ups.rows());
  const Activation projected{.value = inputs, .gradient = inputs};

  add_linear(unit, {up_weight, in, projected});
  for (int64_t part = 0; model.bias && part < std::ssize(up_biases.parts); ++part) {
    const Range cols = Range{0, mine.size()}.shifted(part * round_up(mine.size(), multiple));
    add_bias(unit, unit.weight({{up_biases.parts[part]}}), projected.cols(cols));
  }
  const Activation hidden = add_activation(unit, model.activation, inputs);
  add_linear(unit, {down_weight, hidden, out});
  if (model.bias) {
    add_output_bias(unit, scaling.vector(prefix + "down_proj.bias", width, Role::MlpDownBias, shape), out);
  }
  return {.values = hidden.value, .inputs = inputs};
}

}  // namespace

Hidden add_mlp(Unit& unit, const ModelSettings& model, int64_t layer, const Activation& in, const Activation& out) {
  return add_dense(unit, model, layer, "mlp.", model.inners[layer], in, out);
}

void add_shared_experts(Unit& unit, const ModelSettings& model, int64_t layer, const Activation& in,
                        const Activation& out) {
  add_dense(unit, model, layer, "mlp.shared_experts.", model.shared_experts * model.inners[layer], in, out);
}

}  // namespace cinch::model
