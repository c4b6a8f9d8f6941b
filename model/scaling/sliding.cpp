#include "model/scaling/sliding.h"

#include <cmath>

#include "core/error.h"
#include "model/scaling/base_shape.h"
#include "model/sizing.h"

namespace cinch::model {
namespace {

constexpr std::array kMatrixGroups{"input",          "up",     "down",   "attention_up",
                                   "attention_down", "output", "router", "expansion"};
constexpr std::array kVectorGroups{"norm", "final_norm", "up_bias", "down_bias"};
constexpr RealLimits kConstants{.max = 1e6};
constexpr RealLimits kBetas{.min = 1e-6, .max = 1e6};

struct Sizes {
  double d = 0, m = 0, k = 0, beta = 1;  // For an expansion, d columns and m rows.
  bool heads_share_norms = false;
};

struct Row {
  const char* group = "";
  double scale = 0;  // The standard deviation of a matrix, or the value of a vector.
  Factors factors;   // Adam, SGD, Muon, eps.
};

Row row_of(Role role, BranchType type, const Sizes& sizes) {
  const auto [d, m, k, beta, heads_share_norms] = sizes;
  const bool attends = type == BranchType::Attention;
  switch (role) {
    case Role::Embedding:
      return {"input", 1, {1, d, 1, 1 / d}};
    case Role::Query:
    case Role::Key:
    case Role::Value:
    case Role::DepthKeysValues:
    case Role::MlpGate:
    case Role::MlpUp:
      return {attends ? "attention_up" : "up", 1 / std::sqrt(d), {1 / d, k / d, std::sqrt(m / d), 1 / k}};
    case Role::AttentionOutput:
    case Role::MlpDown:
      return {attends ? "attention_down" : "down",
              beta * std::sqrt(d) / k,
              {beta / k, beta * beta * d / k, beta * std::sqrt(d * m) / k, 1 / d}};
    case Role::Head:
      return {"output", 1 / d, {1 / d, 1 / d, 1, 1}};
    case Role::Router:  // One logit weighs all M channels, so its gradient is M times a channel's.
      return {"router", 1 / std::sqrt(d), {1 / d, k / (d * m), 1, m / k}};
    case Role::Expansion:  // From stream to stream, keeping the mean square.
      return {"expansion", 1 / std::sqrt(d), {1 / d, m / d, std::sqrt(m / d), 1 / m}};
    case Role::NormWeight:
      return {"norm", 1, {1, d * k / m, 1, m / (d * k)}};
    case Role::FinalNormWeight:
      return {"final_norm", 1, {1, d, 1, 1 / d}};
    case Role::QueryNormWeight:
    case Role::KeyNormWeight: {  // One that all heads share sums their gradients.
      const double share = (heads_share_norms ? m : 1) / k;
      return {"norm", 1, {1, 1 / share, 1, share}};
    }
    case Role::QueryBias:
    case Role::KeyBias:
    case Role::ValueBias:
    case Role::MlpGateBias:
    case Role::MlpUpBias:
      return {"up_bias", 0, {1, k, 1, 1 / k}};
    default:
      ensure(is_output_bias(role), "sliding meets no plain layer");
      return {"down_bias", 0, {m / k, d * m / k, 1, 1 / d}};
  }
}

double constant_of(const std::map<std::string, double>& constants, const char* group) {
  const auto found = constants.find(group);
  return found == constants.end() ? 1 : found->second;
}

// Only those that are given are recorded.
std::map<std::string, double> read_constants(Settings& settings, const std::string& prefix, bool tied) {
  if (tied && settings.has(prefix + "output")) {
    settings.refuse(prefix + "output", "a tied head is the embedding, of the group `input`; remove it");
  }
  std::map<std::string, double> constants;
  for (const std::string& key : sliding_keys()) {
    if (key.starts_with(prefix) && settings.has(key)) {
      constants[key.substr(prefix.size())] = settings.real(key, kConstants);
    }
  }
  return constants;
}

int64_t read_group(Settings& settings, const ModelSettings& model) {
  const std::string key = "model.scaling.group";
  const int64_t group = settings.integer(key, {.max = kMaxInner}, 1);
  for (int64_t layer = 0; layer < model.layers(); ++layer) {
    if (model.inners[layer] % group == 0) continue;
    settings.refuse(key, fmt::format("must divide every inner size, and layer {} has {}", layer, model.inners[layer]));
  }
  if (group > 1 && settings.has("model.scaling.truncate")) {
    settings.refuse(key, "groups are drawn without truncation; set model.scaling.truncate=null");
  }
  return group;
}

}  // namespace

Keys sliding_keys() {
  Keys names{"beta", "attention_beta", "group", "base.width", "base.layers", "base.mlp_inner", "base.attention_inner"};
  for (const std::string group : kMatrixGroups) names.insert(names.end(), {"std_mult." + group, "rate_mult." + group});
  for (const std::string group : kVectorGroups) names.push_back("rate_mult." + group);
  for (std::string& name : names) name.insert(0, "model.scaling.");
  return names;
}

void read_sliding(Settings& settings, const ModelSettings& model, const Sizing& sizing, Scaling& scaling) {
  require_plain_sums(settings, model, "sliding");
  auto& [attention, mlp] = scaling.branches;
  mlp.beta = settings.real("model.scaling.beta", kBetas, 1);
  if (model.has_attention()) attention.beta = settings.real("model.scaling.attention_beta", kBetas, 1);
  if (!model.has_attention() && settings.has("model.scaling.attention_beta")) {
    settings.refuse("model.scaling.attention_beta", "a residual_mlp has no attention; remove it");
  }
  scaling.group = read_group(settings, model);
  if (settings.has("model.scaling.base")) scaling.base = read_base(settings, model, sizing, FixedSizes::Demanded);
  scaling.std_mults = read_constants(settings, "model.scaling.std_mult.", model.tie_embeddings);
  scaling.lr_mults = read_constants(settings, "model.scaling.rate_mult.", model.tie_embeddings);
  if (model.tie_embeddings) scaling.width_mult = static_cast<double>(model.width);
}

void apply_sliding(const Scaling& scaling, Role role, const BranchShape& branch, Parameter& parameter) {
  const BranchTotals& totals = scaling.totals(branch.type);
  const auto row_at = [&](double d, double m, double k) {
    return row_of(role, branch.type, {d, m, k, totals.beta, scaling.heads_share_norms});
  };
  const Row row = row_at(branch.width, branch.channels, totals.channels);
  parameter.init_scale = row.scale * constant_of(scaling.std_mults, row.group);
  parameter.lr_factor = constant_of(scaling.lr_mults, row.group);
  parameter.factors = row.factors;
  if (branch.type == BranchType::Mlp && (is_branch_input(role) || is_branch_output(role))) {
    parameter.groups = {scaling.group, is_branch_input(role)};
  }
  if (!scaling.base) return;
  const BaseShape& base = *scaling.base;
  const double channels = role == Role::Expansion ? base.width : base.channels.at(static_cast<size_t>(branch.type));
  const Factors there = row_at(base.width, channels, channels * base.layers).factors;
  parameter.factors = {row.factors.adam / there.adam, row.factors.sgd / there.sgd, row.factors.muon / there.muon,
                       row.factors.eps / there.eps};
}

}  // namespace cinch::model
