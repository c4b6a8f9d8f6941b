// The designs with a single stream, of which a sublayer updates its first coordinates, x.
// A norm of a * v with eps equals one of v with eps / a^2, so no factor ahead of a norm costs a pass.
#include <cmath>

#include "model/residual/parts.h"

namespace cinch::model {
namespace {

Activation own_part(Unit& unit, const Sublayer& sublayer) {
  return unit.slice(kStream, {0, sublayer.width}, Access::Update);
}

// x += scale * F(boost * N(x))
Activation add_scaled(Unit& unit, const ModelSettings& model, const Sublayer& sublayer, double boost, double scale) {
  const Activation x = own_part(unit, sublayer);
  Norm norm = norm_with(unit, sublayer.norm_weight, model.norm_eps);
  norm.boost = boost;
  add_update(unit, x, add_normed_branch(unit, sublayer, norm, x), scale * model.scaling.residual_mult);
  sublayer.probes->rule =
      ResidualRule{.input_norm = model.norm_eps, .boost = boost, .scale = scale * model.scaling.residual_mult};
  return x;
}

void add_pre_ln(Unit& unit, const ModelSettings& model, const Sublayer& sublayer) {
  if (model.norm) {
    add_scaled(unit, model, sublayer, 1, 1);
    return;
  }
  const Activation x = own_part(unit, sublayer);
  add_update(unit, x, add_bare_branch(unit, sublayer, x), model.scaling.residual_mult);
  sublayer.probes->rule = ResidualRule{.scale = model.scaling.residual_mult};
}

void add_lns(Unit& unit, const ModelSettings& model, const Sublayer& sublayer) {
  // In a swap, the factor moves with the weights.
  const int64_t layer = sublayer.intervention.origin_of(sublayer.layer());
  add_scaled(unit, model, sublayer, 1 / std::sqrt(static_cast<double>(layer + 1)), 1);
}

// x += P(F(N(x)))
void add_sandwich(Unit& unit, const ModelSettings& model, const Sublayer& sublayer) {
  const Activation x = own_part(unit, sublayer);
  const Activation y = add_normed_branch(unit, sublayer, norm_with(unit, sublayer.norm_weight, model.norm_eps), x);
  const double eps = model.norm_eps / std::pow(model.scaling.residual_mult, 2);
  add_norm(unit, norm_with(unit, post_norm_weight(sublayer.prefix, sublayer.width), eps), y);
  add_update(unit, x, y, 1);
  sublayer.probes->rule = ResidualRule{.input_norm = model.norm_eps, .output_norm = eps};
}

// x = P(2L x + F(N(x))), but that the first layer has no factor, and its attention no P.
void add_keel(Unit& unit, const ModelSettings& model, const Sublayer& sublayer) {
  const double skip = sublayer.layer() == 0 ? 1 : 2 * static_cast<double>(model.layers());
  const Activation x = add_scaled(unit, model, sublayer, 1, 1 / skip);
  if (sublayer.index == 0) return;
  const double eps = model.norm_eps / (skip * skip);
  add_norm(unit, stream_norm(unit, post_norm_weight(sublayer.prefix, sublayer.width), eps), x);
  sublayer.probes->rule->stream_norm = eps;
}

// x = LayerNorm((2L)^(1/4) x + F(x))
void add_deepnorm(Unit& unit, const ModelSettings& model, const Sublayer& sublayer) {
  const auto layers = static_cast<double>(model.layers());
  const double skip = std::pow(2 * layers, 0.25);
  const Activation x = own_part(unit, sublayer);
  add_update(unit, x, add_bare_branch(unit, sublayer, x), model.scaling.residual_mult / skip);
  Norm norm = stream_norm(unit, sublayer.norm_weight, model.norm_eps / (skip * skip));
  norm.centered = true;
  add_norm(unit, norm, x);
  sublayer.probes->rule = ResidualRule{.stream_norm = norm.eps, .scale = model.scaling.residual_mult / skip};
  scale_init(unit, model.scaling, {Role::Value, Role::AttentionOutput, Role::MlpGate, Role::MlpUp, Role::MlpDown},
             std::pow(8 * layers, -0.25));
}

}  // namespace

const Design kPreLn{"pre_ln", add_pre_ln, finish_stream};
const Design kSandwich{"sandwich", add_sandwich, finish_stream};
const Design kLns{"lns", add_lns, finish_stream};
const Design kDeepNorm{
    .name = "deepnorm", .add_sublayer = add_deepnorm, .finish = finish_stream, .multiplies_stream = true};
const Design kKeel{.name = "keel", .add_sublayer = add_keel, .finish = finish_stream, .multiplies_stream = true};

}  // namespace cinch::model
