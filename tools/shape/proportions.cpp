#include "tools/shape/proportions.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "train/setup/settings.h"

namespace cinch::tools {
namespace {

constexpr int64_t kInnerMultiple = 16;
constexpr int64_t kLargestDenominator = 4;

model::Sizing read_sizing(const SettingsNode& tree, const model::ModelSettings& model) {
  Settings settings(tree, train::RunSettings::keys());
  model::Sizing sizing = model::Sizing::read(settings, model, model.layers());
  if (!sizing.listed_key.empty()) {
    settings.refuse(sizing.listed_key, "a list fits only one shape, and a budget finds another; give one number");
  }
  return sizing;
}

}  // namespace

model::ModelSettings read_model(const SettingsNode& tree) {
  Settings settings(tree, train::RunSettings::keys());
  return model::ModelSettings::read(settings);
}

Proportions::Proportions(const SettingsNode& tree)
    : model_(read_model(train::with(tree, {"model.widths=null", "model.residual=null"}))),
      sizing_(read_sizing(tree, model_)),
      inner_(inner_rule()) {}

// Where the width sets the query heads, the key heads must divide them.
int64_t Proportions::usual_quantum() const {
  const bool grouped = sizing_.heads.empty() && !sizing_.kv_heads.empty();
  return std::min(model::kMaxWidth, std::lcm<int64_t>(32, width_multiple() * (grouped ? sizing_.kv_heads.front() : 1)));
}

Shape Proportions::at(int64_t layers, int64_t width) const {
  const int64_t inner = model_.kind == model::Kind::PlainMlp ? width
                        : inner_.key.empty() ? std::llrint(sizing_.inner_at(static_cast<double>(width), layers))
                                             : inner_.at(width);
  Shape shape{layers, width, std::max<int64_t>(inner, 1), sizing_.heads_at(0, width, layers).size};
  shape.overrides = {fmt::format("model.layers={}", layers), fmt::format("model.width={}", width)};
  if (!inner_.key.empty()) shape.overrides.push_back(fmt::format("{}={}", inner_.key, shape.inner));
  return shape;
}

double Proportions::parameters(const Shape& shape, bool backbone_only) const {
  const double backbone = static_cast<double>(shape.layers) * static_cast<double>(count_layer(shape));
  const int64_t ends = (model_.tie_embeddings ? 1 : 2) * model_.vocab + (model_.final_norm ? 1 : 0);
  return backbone + (backbone_only ? 0 : static_cast<double>(shape.width * ends));
}

int64_t Proportions::InnerRule::at(int64_t width) const {
  const double size = static_cast<double>(width) * numerator / denominator;
  return std::max<int64_t>(1, std::llrint(multiple > 0 ? std::ceil(size / multiple) * multiple : size));
}

Proportions::InnerRule Proportions::inner_rule() const {
  const auto inner = static_cast<double>(model_.inners.front());
  const auto width = static_cast<double>(model_.width);
  if (model_.experts > 0) return {"model.moe.inner", inner, width};
  if (sizing_.inner_key != "model.mlp_inner") return {};
  for (int64_t denominator = 1; denominator <= kLargestDenominator; ++denominator) {
    const int64_t numerator = model_.inners.front() * denominator / model_.width;
    InnerRule rule{"model.mlp_inner", static_cast<double>(numerator), static_cast<double>(denominator), kInnerMultiple};
    if (numerator > 0 && rule.at(model_.width) == model_.inners.front()) return rule;
  }
  return {"model.mlp_inner", inner, width};
}

int64_t Proportions::count_layer(const Shape& shape) const {
  const int64_t width = shape.width;
  if (model_.kind == model::Kind::PlainMlp) return width * width + (model_.bias ? width : 0);
  const model::Sizing::Heads heads = sizing_.heads_at(0, width, shape.layers);
  const int64_t ups = (model_.is_gated() ? 2 : 1) * shape.inner;
  const int64_t mlp = (ups + shape.inner) * model_.mlps() + model_.experts;
  const int64_t norm_weights = !model_.norm ? 0 : model_.has_attention() ? 2 : 1;
  return width * (2 * (heads.queries + heads.keys) * heads.size + mlp + norm_weights) +
         (model_.bias ? ups + width : 0) + (model_.bias_rate ? model_.experts : 0) +
         count_attention_vectors(heads, width);
}

int64_t Proportions::count_attention_vectors(const model::Sizing::Heads& heads, int64_t width) const {
  const int64_t normed = model_.qk_norm == model::QkNorm::Head ? 2 : heads.queries + heads.keys;
  const int64_t biased = model_.attention_bias == model::AttentionBias::None ? 0 : heads.queries + 2 * heads.keys;
  return ((model_.qk_norm == model::QkNorm::None ? 0 : normed) + biased) * heads.size +
         (model_.attention_bias == model::AttentionBias::Qkvo ? width : 0);
}

}  // namespace cinch::tools
