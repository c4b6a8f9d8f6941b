#include "model/scaling/scaling.h"

#include <cmath>
#include <numbers>

#include "model/scaling/critical_point.h"
#include "model/scaling/depth_mup.h"
#include "model/scaling/equivalence.h"
#include "model/scaling/sliding.h"
#include "model/settings.h"

namespace cinch::model {
namespace {

Scaling::Kind read_kind(Settings& settings, const ModelSettings& model) {
  const std::string name =
      model.kind == Kind::PlainMlp
          ? settings.choice("model.scaling.kind", {"critical", "standard"}, " in a plain_mlp")
          : settings.choice("model.scaling.kind", {"standard", "mup", "depth_mup", "completep", "sliding"},
                            ", and in a plain_mlp critical");
  return name == "standard"    ? Scaling::Kind::Standard
         : name == "mup"       ? Scaling::Kind::Mup
         : name == "depth_mup" ? Scaling::Kind::DepthMup
         : name == "completep" ? Scaling::Kind::CompleteP
         : name == "sliding"   ? Scaling::Kind::Sliding
                               : Scaling::Kind::Critical;
}

BranchTotals totals_of(const ModelSettings& model, BranchType type) {
  double channels = 0;
  for (int64_t layer = 0; layer < model.layers(); ++layer) channels += model.branch_shape(type, layer).channels;
  return {channels};
}

void read_mup(Settings& settings, Scaling& scaling) {
  scaling.init_std = settings.real("model.scaling.init_std", kPositive, 0.1);
  scaling.width_mult = settings.real("model.scaling.width_mult", kPositive, 8);
  scaling.embedding_mult = settings.real("model.scaling.embedding_mult", kPositive, 12);
  scaling.residual_mult = settings.real("model.scaling.residual_mult", kPositive, 0.22);
}

void read_multipliers(Settings& settings, const ModelSettings& model, Scaling& scaling) {
  if (scaling.kind != Scaling::Kind::Standard && !scaling.is_depth_mup()) {
    settings.refuse("model.multipliers",
                    "only model.scaling.kind = standard, depth_mup and completep leave these free; remove them");
  }
  const auto factor = [&](const std::string& name) {
    return settings.real("model.multipliers." + name, {.min = 1e-6, .max = 1e6}, 1);
  };
  scaling.embedding_mult = factor("embedding");
  if (model.kind != Kind::PlainMlp) scaling.residual_mult *= factor("residual");
  if (model.has_attention()) scaling.attention_mult = factor("attention");
  scaling.width_mult /= factor("logits");
}

void read_critical(Settings& settings, const ModelSettings& model, Scaling& scaling) {
  const std::optional<CriticalPoint> point = critical_point(model.activation, model.skip);
  if (!point && !settings.has("model.scaling.weight_variance")) {
    settings.refuse("model.skip", "leaves no critical point; lower it, or give model.scaling.weight_variance");
  }
  const CriticalPoint usual = point.value_or(CriticalPoint{});
  // Where K* is zero, any start falls towards it.
  const double kernel = usual.kernel.value_or(0);
  scaling.init_std = settings.real("model.scaling.init_std", kPositive, kernel > 0 ? std::sqrt(kernel) : 1);
  scaling.weight_variance = settings.real("model.scaling.weight_variance", kPositive, usual.weight_variance);
  scaling.bias_variance = settings.real("model.scaling.bias_variance", kNonNegative, usual.bias_variance);
  if (scaling.bias_variance > 0 && !model.bias) {
    settings.refuse("model.scaling.bias_variance", "needs biases; set it to 0, or model.bias=true");
  }
}

void apply_mup(const Scaling& scaling, Role role, const BranchShape& branch, Parameter& parameter) {
  if (!is_branch_input(role) && !is_branch_output(role) && role != Role::Router) return;
  parameter.init_scale *= std::sqrt(static_cast<double>(scaling.reference_width) / (branch.width * scaling.width_mult));
  if (is_branch_output(role)) parameter.init_scale /= std::sqrt(2 * static_cast<double>(scaling.layers));
  parameter.lr_factor = 1 / scaling.width_mult;
}

// The rules that take matrices and vectors alike.
void apply_to_any_tensor(const Scaling& scaling, const BranchShape& branch, Parameter& parameter) {
  if (scaling.is_depth_mup()) apply_depth_mup(scaling, branch, parameter);
  const auto found = scaling.equivalence.find(parameter.shape.name);
  if (found != scaling.equivalence.end()) parameter.factors = found->second;
}

}  // namespace

Keys Scaling::keys() {
  Keys keys;
  for (const char* name : {"kind", "init_std", "width_mult", "embedding_mult", "residual_mult", "truncate", "stds",
                           "weight_variance", "bias_variance", "learning_rates"}) {
    keys.push_back(std::string("model.scaling.") + name);
  }
  for (const char* name : {"embedding", "residual", "attention", "logits"}) {
    keys.push_back(std::string("model.multipliers.") + name);
  }
  const Keys more = sliding_keys();
  keys.insert(keys.end(), more.begin(), more.end());
  return keys;
}

Scaling Scaling::read(Settings& settings, const ModelSettings& model, const Sizing& sizing) {
  Scaling scaling{.kind = read_kind(settings, model),
                  .reference_width = model.width,
                  .layers = model.layers(),
                  .branches = {totals_of(model, BranchType::Attention), totals_of(model, BranchType::Mlp)},
                  .heads_share_norms = model.qk_norm == QkNorm::Head};
  if (scaling.kind == Kind::Standard) scaling.init_std = settings.real("model.scaling.init_std", kPositive, 0.02);
  if (scaling.kind == Kind::Mup) read_mup(settings, scaling);
  if (scaling.is_depth_mup()) read_depth_mup(settings, model, sizing, scaling);
  if (scaling.kind == Kind::Sliding) read_sliding(settings, model, sizing, scaling);
  if (scaling.kind == Kind::Critical) read_critical(settings, model, scaling);
  if (settings.has("model.multipliers")) read_multipliers(settings, model, scaling);
  if (settings.has("model.scaling.truncate")) scaling.truncate = settings.real("model.scaling.truncate", {.min = 1});
  scaling.stds = settings.named_reals("model.scaling.stds", kNonNegative);
  if (scaling.kind == Kind::Critical &&
      settings.choice("model.scaling.learning_rates", {"uniform", "equivalence"}) == "equivalence") {
    scaling.equivalence = equivalence_factors(settings, model, scaling);
  }
  return scaling;
}

double Scaling::score_scale(int64_t head_size) const {
  const auto size = static_cast<double>(head_size);
  return attention_mult / (kind == Kind::Mup || is_depth_mup() ? size : std::sqrt(size));
}

Parameter Scaling::matrix(std::string name, int64_t out, int64_t in, Role role, const BranchShape& branch) const {
  const bool is_hidden = role != Role::Embedding && role != Role::Head && role != Role::Router;
  Parameter parameter{.shape = {std::move(name), {out, in}},
                      .init = Init::Normal,
                      .init_scale = init_std,
                      .truncate = truncate,
                      .hidden_matrices = is_hidden ? 1 : 0,
                      .role = role};
  const auto fan_in = static_cast<double>(in);
  if (kind == Kind::Sliding) {
    apply_sliding(*this, role,
                  branch.width > 0 ? branch : BranchShape{.width = fan_in, .channels = static_cast<double>(out)},
                  parameter);
  } else if (role == Role::Expansion) {
    parameter.init = Init::Uniform;
    parameter.init_scale = 1 / std::sqrt(fan_in);
  } else if (kind == Kind::Mup) {
    apply_mup(*this, role, branch, parameter);
  } else if (kind == Kind::Critical && role != Role::Embedding) {
    parameter.init_scale = std::sqrt((role == Role::Head ? 1 : weight_variance) / fan_in);
  }
  apply_to_any_tensor(*this, branch, parameter);
  if (const auto given = stds.find(parameter.shape.name); given != stds.end()) {
    parameter.init_scale = given->second * (parameter.init == Init::Uniform ? std::sqrt(3.0) : 1);
  }
  return parameter;
}

Parameter Scaling::vector(std::string name, int64_t size, Role role, const BranchShape& branch) const {
  Parameter parameter = norm_weight(std::move(name), size, role);
  if (kind == Kind::Sliding) {
    apply_sliding(*this, role, branch.width > 0 ? branch : BranchShape{.width = static_cast<double>(size)}, parameter);
  }
  apply_to_any_tensor(*this, branch, parameter);
  if (role == Role::NormWeight || role == Role::FinalNormWeight || is_qk_norm_weight(role)) return parameter;
  const auto given = stds.find(parameter.shape.name);
  parameter.init_scale = given != stds.end() ? given->second : std::sqrt(bias_variance);
  parameter.truncate = truncate;
  if (given != stds.end() || bias_variance > 0) parameter.init = Init::Normal;
  return parameter;
}

Parameter Scaling::norm_weight(std::string name, int64_t width, Role role) {
  return {.shape = {std::move(name), {width}}, .decay = Decay::OnRequest, .role = role};
}

double variance_of(const Parameter& parameter) {
  const double square = parameter.init_scale * parameter.init_scale;
  if (parameter.init != Init::Normal) return parameter.init == Init::Uniform ? square / 3 : 0;
  const double cut = parameter.truncate;
  if (cut == 0) return square;
  const double density = std::exp(-cut * cut / 2) / std::sqrt(2 * std::numbers::pi);
  return square * (1 - 2 * cut * density / std::erf(cut / std::numbers::sqrt2));
}

}  // namespace cinch::model
