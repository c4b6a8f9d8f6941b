#include "tools/shape/shape.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <numeric>

#include <utility>
#include "core/error.h"
#include "core/output.h"
#include "core/text.h"
#include "model/model.h"
#include "model/sizing.h"
#include "train/setup/settings.h"

namespace cinch::tools {
namespace {

using model::kMaxLayers;
using model::kMaxWidth;

constexpr int64_t kInnerMultiple = 16;
constexpr int64_t kLargestDenominator = 4;
constexpr double kLargestMiss = 0.25;
constexpr const char* kWaistKey = "model.widths.bottleneck_layer";

// The inner size for a width: a fraction of it, rounded up to `multiple`, or without one to the nearest whole number.
struct InnerRule {
  std::string key;  // Empty where model.mlp_ratio or the recipe gives it.
  double numerator = 0;
  double denominator = 1;
  double multiple = 0;

  int64_t at(int64_t width) const {
    const double size = static_cast<double>(width) * numerator / denominator;
    return std::max<int64_t>(1, std::llrint(multiple > 0 ? std::ceil(size / multiple) * multiple : size));
  }
};

model::Sizing read_sizing(const SettingsNode& tree, const model::ModelSettings& model) {
  Settings settings(tree, train::RunSettings::keys());
  model::Sizing sizing = model::Sizing::read(settings, model, model.layers());
  if (!sizing.listed_key.empty()) {
    settings.refuse(sizing.listed_key, "a list fits only one shape, and a budget finds another; give one number");
  }
  return sizing;
}

InnerRule inner_rule(const model::Sizing& sizing, const model::ModelSettings& model) {
  const auto inner = static_cast<double>(model.inners.front());
  const auto width = static_cast<double>(model.width);
  if (model.experts > 0) return {"model.moe.inner", inner, width};
  if (sizing.inner_key != "model.mlp_inner") return {};
  for (int64_t denominator = 1; denominator <= kLargestDenominator; ++denominator) {
    const int64_t numerator = model.inners.front() * denominator / model.width;
    InnerRule rule{"model.mlp_inner", static_cast<double>(numerator), static_cast<double>(denominator), kInnerMultiple};
    if (numerator > 0 && rule.at(model.width) == model.inners.front()) return rule;
  }
  return {"model.mlp_inner", inner, width};
}

double read_count(const Settings& settings, const SettingsNode& section, const std::string& key) {
  std::string text = section.find(key)->text;
  std::erase_if(text, [](char c) { return c == '_' || c == ' '; });
  double count = 0;
  const char* stop = std::from_chars(text.data(), text.data() + text.size(), count).ptr;
  std::string unit = text.substr(stop - text.data());
  if (unit.size() == 1) unit[0] = static_cast<char>(std::toupper(static_cast<unsigned char>(unit[0])));
  count *= unit.empty() ? 1 : unit == "K" ? 1e3 : unit == "M" ? 1e6 : unit == "B" || unit == "G" ? 1e9 : 0;
  if (!(count >= 1 && count <= 1e15)) settings.refuse(key, "expected a count of parameters, as 400M, 1.6B or 4e8");
  return count;
}

class Solver {
 public:
  // `plain` is the model as Pre-LN at constant width.
  Solver(const SettingsNode& plain, bool backbone_only, double budget)
      : model_(read_model(plain)),
        sizing_(read_sizing(plain, model_)),
        inner_(inner_rule(sizing_, model_)),
        backbone_only_(backbone_only),
        budget_(budget) {}

  const model::ModelSettings& model() const { return model_; }
  int64_t width_multiple() const { return sizing_.width_multiple(0); }
  // Where the width sets the query heads, the key heads must divide them.
  int64_t usual_quantum() const {
    const bool grouped = sizing_.heads.empty() && !sizing_.kv_heads.empty();
    return std::min(kMaxWidth, std::lcm<int64_t>(32, width_multiple() * (grouped ? sizing_.kv_heads.front() : 1)));
  }

  double count(const Shape& shape) const {
    const double backbone = static_cast<double>(shape.layers) * static_cast<double>(count_layer(shape));
    const int64_t ends = (model_.tie_embeddings ? 1 : 2) * model_.vocab + (model_.final_norm ? 1 : 0);
    return backbone + (backbone_only_ ? 0 : static_cast<double>(shape.width * ends));
  }
  double miss(const Shape& shape) const { return std::abs(count(shape) / budget_ - 1); }

  Shape at_depth(int64_t layers, int64_t quantum) const {
    const auto of = [&](int64_t quanta) { return sized(layers, quanta * quantum); };
    int64_t low = 1;
    int64_t high = kMaxWidth / quantum;
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      (count(of(middle)) < budget_ ? low : high) = middle;
    }
    Shape shape = of(miss(of(low)) <= miss(of(high)) ? low : high);
    shape.overrides = {fmt::format("model.layers={}", layers), fmt::format("model.width={}", shape.width)};
    if (!inner_.key.empty()) shape.overrides.push_back(fmt::format("{}={}", inner_.key, shape.inner));
    return shape;
  }

  Shape at_aspect(double aspect, int64_t quantum) const {
    const auto distance = [&](const Shape& shape) {
      return std::pair(miss(shape) > kLargestMiss, std::abs(std::log(static_cast<double>(shape.width) /
                                                                     static_cast<double>(shape.layers) / aspect)));
    };
    Shape best = at_depth(1, quantum);
    for (int64_t layers = 2; layers <= kMaxLayers; ++layers) {
      Shape shape = at_depth(layers, quantum);
      if (distance(shape) < distance(best)) best = std::move(shape);
    }
    return best;
  }

 private:
  Shape sized(int64_t layers, int64_t width) const {
    const int64_t inner = model_.kind == model::Kind::PlainMlp ? width
                          : inner_.key.empty() ? std::llrint(sizing_.inner_at(static_cast<double>(width), layers))
                                               : inner_.at(width);
    return {layers, width, std::max<int64_t>(inner, 1), sizing_.heads_at(0, width, layers).size};
  }

  int64_t count_layer(const Shape& shape) const {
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

  int64_t count_attention_vectors(const model::Sizing::Heads& heads, int64_t width) const {
    const int64_t normed = model_.qk_norm == model::QkNorm::Head ? 2 : heads.queries + heads.keys;
    const int64_t biased = model_.attention_bias == model::AttentionBias::None ? 0 : heads.queries + 2 * heads.keys;
    return ((model_.qk_norm == model::QkNorm::None ? 0 : normed) + biased) * heads.size +
           (model_.attention_bias == model::AttentionBias::Qkvo ? width : 0);
  }

  model::ModelSettings model_;
  model::Sizing sizing_;
  InnerRule inner_;
  bool backbone_only_;
  double budget_;
};

// At the same fraction of `layers` as it had of the depth that it was given for.
int64_t moved_waist(const SettingsNode& tree, const SettingsNode& start, int64_t layers) {
  const auto number = [](const SettingsNode& from, const std::string& key) {
    return static_cast<double>(
        Settings(train::only_keys(from, {"model"}), train::RunSettings::keys()).integer(key, {}));
  };
  const bool is_inherited = tree.find(kWaistKey)->layer <= start.layer && start.find("model.layers") != nullptr;
  const double depth = number(is_inherited ? start : tree, "model.layers");
  return std::clamp<int64_t>(std::llrint(number(tree, kWaistKey) * static_cast<double>(layers) / depth), 2, layers - 1);
}

}  // namespace

ParameterCount count_parameters(const model::ModelSettings& model) {
  ParameterCount count;
  for (const Parameter& parameter : model::list_parameters(model::build_units(model, {}))) {
    const int64_t size = parameter.shape.whole().size();
    count.total += size;
    count.backbone += parameter.layer >= 0 ? size : 0;
  }
  return count;
}

model::ModelSettings read_model(const SettingsNode& tree) {
  Settings settings(tree, train::RunSettings::keys());
  return model::ModelSettings::read(settings);
}

std::optional<Shape> take_shape(SettingsNode& tree, const SettingsNode& start) {
  const SettingsNode section = train::only_keys(tree, {"shape"});
  std::erase_if(tree.children, [](const SettingsNode& child) { return child.key == "shape"; });
  const Keys keys{"shape.parameters", "shape.backbone", "shape.aspect", "shape.quantum"};
  Settings settings(section, keys);
  if (std::ranges::none_of(keys, [&](const std::string& key) { return settings.has(key); })) return {};
  const bool backbone_only = settings.has("shape.backbone");
  if (backbone_only == settings.has("shape.parameters")) {
    settings.refuse("shape.parameters", "give one budget, either this or shape.backbone");
  }
  const std::string key = backbone_only ? "shape.backbone" : "shape.parameters";
  const Solver solver(train::with(tree, {"model.widths=null", "model.residual=null"}), backbone_only,
                      read_count(settings, section, key));
  const int64_t even_heads = solver.width_multiple();
  const int64_t quantum = settings.integer("shape.quantum", {.max = kMaxWidth}, solver.usual_quantum());
  if (quantum % even_heads != 0) {
    settings.refuse("shape.quantum", fmt::format("must be a multiple of {}, for an even head size", even_heads));
  }
  Shape shape = settings.has("shape.aspect")
                    ? solver.at_aspect(settings.real("shape.aspect", {.min = 1e-3, .max = kMaxWidth}), quantum)
                    : solver.at_depth(solver.model().layers(), quantum);
  if (solver.miss(shape) > kLargestMiss) {
    settings.refuse(key, fmt::format("the nearest shape, {} of width {}, has {}; change the budget, the depth or "
                                     "aspect, the quantum ({}) or model.vocab",
                                     counted(shape.layers, "layer"), shape.width,
                                     with_commas(std::llround(solver.count(shape))), quantum));
  }
  if (tree.find(kWaistKey) != nullptr && shape.layers > 2) {
    shape.overrides.push_back(fmt::format("{}={}", kWaistKey, moved_waist(tree, start, shape.layers)));
  }
  return shape;
}

void shape_command(const ShapeRequest& request) {
  train::ConfigSource config = request.config;
  if (config.file.find('=') < config.file.find('/')) {
    config.overrides.insert(config.overrides.begin(), std::exchange(config.file, kUsualShapeConfig));
  }
  SettingsNode tree = train::load_run_config(config);
  apply_overrides(tree, request.wishes);
  if (tree.find("shape.parameters") == nullptr && tree.find("shape.backbone") == nullptr) {
    throw InputError("give a budget, as --parameters 400M or --backbone 300M; see `cinch shape --help`");
  }
  const Shape shape = *take_shape(tree, train::load_config(config.file));
  apply_overrides(tree, shape.overrides);
  train::check_scales(tree);
  const model::ModelSettings model = read_model(tree);
  const ParameterCount count = count_parameters(model);
  const double aspect = static_cast<double>(shape.width) / static_cast<double>(shape.layers);
  if (request.json) {
    print(fmt::format(R"({{"layers": {}, "width": {}, "aspect": {}, "head_size": {}, "inner": {}, "parameters": {}, )"
                      R"("backbone_parameters": {}, "overrides": ["{}"]}})"
                      "\n",
                      shape.layers, shape.width, aspect, shape.head_size, shape.inner, count.total, count.backbone,
                      join(shape.overrides, R"(", ")")),
          "the result");
  } else {
    print(fmt::format("{} of width {}: aspect {:.1f}{}, inner size {}\n{} parameters, {} in the layers\n{}\n",
                      counted(shape.layers, "layer"), shape.width, aspect,
                      model.has_attention() ? fmt::format(", head size {}", shape.head_size) : "", shape.inner,
                      with_commas(count.total), with_commas(count.backbone), join(shape.overrides, " ")),
          "the result");
  }
}

}  // namespace cinch::tools
