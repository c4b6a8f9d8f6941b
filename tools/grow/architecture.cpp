#include "tools/grow/architecture.h"

#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "core/yaml.h"
#include "model/model.h"
#include "train/setup/settings.h"

namespace cinch::tools::grow {
namespace {

// One number is the size at the reference width.
std::string inner_sizes(const ModelSizes& shape) {
  const auto scaled = [](int64_t size, int64_t to, int64_t from) {
    return std::llrint(static_cast<double>(size * to) / static_cast<double>(from));
  };
  const int64_t inner = scaled(shape.layers.front().units, shape.width, shape.layers.front().width);
  const bool follows = std::ranges::all_of(
      shape.layers, [&](const Layer& layer) { return layer.units == scaled(inner, layer.width, shape.width); });
  return follows ? std::to_string(inner) : as_list(shape.sizes(&Layer::units));
}

// Values are spelt as briefly as they can be, so that a model of a usual shape keeps the usual settings.
std::vector<std::string> size_overrides(const model::ModelSettings& model, const ModelSizes& shape) {
  const bool is_constant =
      std::ranges::all_of(shape.layers, [&](const Layer& layer) { return layer.width == shape.width; });
  std::vector<std::string> words{fmt::format("model.width={}", shape.width),
                                 fmt::format("model.layers={}", shape.layers.size()),
                                 "model.widths=" + (is_constant ? "null" : as_list(shape.sizes(&Layer::width))),
                                 "model.recipe=null", "model.mlp_ratio=null"};
  if (model.kind == model::Kind::PlainMlp) return words;
  words.push_back((model.experts > 0 ? "model.moe.inner=" : "model.mlp_inner=") + inner_sizes(shape));
  if (!model.has_attention()) return words;
  const bool fill = std::ranges::all_of(
      shape.layers, [](const Layer& layer) { return layer.heads * layer.head_size == layer.width; });
  words.push_back("model.heads=" + one_or_list(shape.sizes(&Layer::heads)));
  words.push_back("model.kv_heads=" + one_or_list(shape.sizes(&Layer::kv_heads)));
  words.emplace_back("model.kv_group=null");
  words.push_back("model.head_size=" + (fill ? "null" : one_or_list(shape.sizes(&Layer::head_size))));
  return words;
}

// The options that are given as lists by layer follow their layers.
std::vector<std::string> option_overrides(const SettingsNode& tree, const ModelSizes& shape) {
  std::vector<std::string> words;
  const auto follow = [&](const std::string& key, const auto& value_in) {
    const SettingsNode* node = tree.find(key);
    if (node != nullptr && node->kind == SettingsNode::Kind::List)
      words.push_back(key + "=" + one_or_list(transformed(shape.layers, value_in)));
  };
  follow("model.window", &Layer::window);
  follow("model.rope", [](const Layer& layer) { return std::string(layer.rope.kind_name()); });
  follow("model.rope_theta", [](const Layer& layer) { return number_yaml(layer.rope.theta); });
  return words;
}

// What initialized the old shape would now be wrong, or refused. Kinds with a base shape follow the new one.
std::vector<std::string> scaling_overrides(const model::ModelSettings& model, const ModelSizes& shape) {
  const model::Scaling& scaling = model.scaling;
  std::vector<std::string> words{"model.init_from=null", "train.resume_from=null", "model.scaling.stds=null"};
  if (!std::ranges::all_of(shape.layers, [&](const Layer& layer) { return layer.units % scaling.group == 0; })) {
    words.emplace_back("model.scaling.group=null");
  }
  if (scaling.kind == model::Scaling::Kind::Mup) {
    const double growth = static_cast<double>(shape.width) / static_cast<double>(model.width);
    words.push_back(fmt::format("model.scaling.width_mult={}", scaling.width_mult * growth));
  }
  return words;
}

void set_origin(SettingsNode& node, const std::string& origin) {
  node.origin = origin;
  for (SettingsNode& child : node.children) set_origin(child, origin);
}

}  // namespace

Architecture::Architecture(SettingsNode tree) : tree_(std::move(tree)) {
  Settings settings(tree_, train::RunSettings::keys());
  model_ = model::ModelSettings::read(settings);
  for (const model::Unit& unit : model::build_units(model_, {})) {
    const std::vector<Parameter> own = model::list_parameters({unit});
    const auto norm = std::ranges::find(own, Role::NormWeight, &Parameter::role);
    for (const Parameter& parameter : own) {
      parameters_.try_emplace(parameter.shape.name, parameter);
      norms_[parameter.shape.name] = norm == own.end() ? "" : norm->shape.name;
    }
  }
}

ModelSizes Architecture::shape() const {
  ModelSizes found{model_.width, std::vector<Layer>(model_.layers())};
  for (int64_t i = 0; i < model_.layers(); ++i) {
    found.layers[i] = {model_.widths[i],     model_.kind == model::Kind::PlainMlp ? 0 : model_.inners[i],
                       model_.heads[i],      model_.kv_heads[i],
                       model_.head_sizes[i], model_.windows[i],
                       model_.ropes[i]};
  }
  return found;
}

int64_t Architecture::parameter_count() const {
  int64_t count = 0;
  for (const auto& [name, parameter] : parameters_) count += parameter.shape.whole().size();
  return count;
}

Architecture Architecture::reshaped(const ModelSizes& shape, const std::string& cause) const {
  std::vector<std::string> words = size_overrides(model_, shape);
  for (std::string& word : option_overrides(tree_, shape)) words.push_back(std::move(word));
  for (std::string& word : scaling_overrides(model_, shape)) words.push_back(std::move(word));
  SettingsNode tree = train::with(tree_, words);
  set_origin(tree, cause + ": the result is no valid model");
  Architecture next(std::move(tree));
  next.overrides_ = overrides_;
  next.overrides_.insert(next.overrides_.end(), words.begin(), words.end());
  return next;
}

std::string in_layer(const Parameter& parameter, int64_t layer) {
  return model::layer_prefix(layer) + parameter.shape.name.substr(model::layer_prefix(parameter.layer).size());
}

}  // namespace cinch::tools::grow
