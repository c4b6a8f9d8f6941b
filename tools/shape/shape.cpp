#include "tools/shape/shape.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <utility>

#include "core/error.h"
#include "core/text.h"
#include "train/setup/config_file.h"
#include "train/setup/settings.h"

namespace cinch::tools {
namespace {

using model::kMaxLayers;
using model::kMaxWidth;

constexpr double kLargestMiss = 0.25;

Keys wish_keys() { return {"shape.parameters", "shape.backbone", "shape.aspect", "shape.quantum"}; }

struct Solver {
  const Proportions& proportions;
  bool backbone_only;
  double budget;
  int64_t quantum;

  double count(const Shape& shape) const { return proportions.parameters(shape, backbone_only); }
  double miss(const Shape& shape) const { return std::abs(count(shape) / budget - 1); }

  Shape at_depth(int64_t layers) const {
    const auto of = [&](int64_t quanta) { return proportions.at(layers, quanta * quantum); };
    int64_t low = 1;
    int64_t high = kMaxWidth / quantum;
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      (count(of(middle)) < budget ? low : high) = middle;
    }
    return of(miss(of(low)) <= miss(of(high)) ? low : high);
  }

  Shape at_aspect(double aspect) const {
    const auto distance = [&](const Shape& shape) {
      return std::pair(miss(shape) > kLargestMiss, std::abs(std::log(static_cast<double>(shape.width) /
                                                                     static_cast<double>(shape.layers) / aspect)));
    };
    Shape best = at_depth(1);
    for (int64_t layers = 2; layers <= kMaxLayers; ++layers) {
      Shape shape = at_depth(layers);
      if (distance(shape) < distance(best)) best = std::move(shape);
    }
    return best;
  }
};

// At the same fraction of `layers` as it had of the depth that it was given for.
int64_t moved_layer(const std::string& key, const SettingsNode& tree, const SettingsNode& start, int64_t layers) {
  const auto number = [](const SettingsNode& from, const std::string& name) {
    return static_cast<double>(
        Settings(train::only_keys(from, {"model"}), train::RunSettings::keys()).integer(name, {}));
  };
  const bool is_inherited = tree.find(key)->layer <= start.layer && start.find("model.layers") != nullptr;
  const double depth = number(is_inherited ? start : tree, "model.layers");
  return std::clamp<int64_t>(std::llrint(number(tree, key) * static_cast<double>(layers) / depth), 2, layers - 1);
}

}  // namespace

ShapeWish::ShapeWish(SettingsNode& tree)
    : section_(train::only_keys(tree, {"shape"})), settings_(section_, wish_keys()) {
  std::erase_if(tree.children, [](const SettingsNode& child) { return child.key == "shape"; });
}

bool ShapeWish::is_empty() const {
  return std::ranges::none_of(wish_keys(), [&](const std::string& key) { return settings_.has(key); });
}

std::optional<double> ShapeWish::parameters() const {
  if (!settings_.has(budget_key())) return {};
  if (is_for_backbone() && settings_.has("shape.parameters")) {
    settings_.refuse("shape.parameters", "give one budget, either this or shape.backbone");
  }
  std::string text = section_.find(budget_key())->text;
  std::erase_if(text, [](char c) { return c == '_' || c == ' '; });
  double count = 0;
  const char* stop = std::from_chars(text.data(), text.data() + text.size(), count).ptr;
  std::string unit = text.substr(stop - text.data());
  if (unit.size() == 1) unit[0] = static_cast<char>(std::toupper(static_cast<unsigned char>(unit[0])));
  count *= unit.empty() ? 1 : unit == "K" ? 1e3 : unit == "M" ? 1e6 : unit == "B" || unit == "G" ? 1e9 : 0;
  if (!(count >= 1 && count <= 1e15)) refuse_budget("expected a count of parameters, as 400M, 1.6B or 4e8");
  return count;
}

std::optional<double> ShapeWish::aspect() {
  if (!settings_.has("shape.aspect")) return {};
  return settings_.real("shape.aspect", {.min = 1e-3, .max = kMaxWidth});
}

int64_t ShapeWish::quantum(const Proportions& proportions) {
  const int64_t quantum = settings_.integer("shape.quantum", {.max = kMaxWidth}, proportions.usual_quantum());
  if (const int64_t multiple = proportions.width_multiple(); quantum % multiple != 0) {
    settings_.refuse("shape.quantum",
                     fmt::format("must be a multiple of {}, for whole heads of an even size", multiple));
  }
  return quantum;
}

std::optional<Shape> take_shape(SettingsNode& tree, const SettingsNode& start) {
  ShapeWish wish(tree);
  if (wish.is_empty()) return {};
  const std::optional<double> budget = wish.parameters();
  if (!budget) wish.refuse_budget("give one budget, either this or shape.backbone");
  const Proportions proportions(tree);
  const Solver solver{proportions, wish.is_for_backbone(), *budget, wish.quantum(proportions)};
  const std::optional<double> aspect = wish.aspect();
  Shape shape = aspect ? solver.at_aspect(*aspect) : solver.at_depth(proportions.layers());
  if (solver.miss(shape) > kLargestMiss) {
    wish.refuse_budget(fmt::format(
        "the nearest shape, {} of width {}, has {}; change the budget, the depth or "
        "aspect, the quantum ({}) or model.vocab",
        counted(shape.layers, "layer"), shape.width, with_commas(std::llround(solver.count(shape))), solver.quantum));
  }
  for (const char* key : {"model.widths.bottleneck_layer", "model.widths.peak_layer"}) {
    if (tree.find(key) == nullptr || shape.layers < 3) continue;
    shape.overrides.push_back(fmt::format("{}={}", key, moved_layer(key, tree, start, shape.layers)));
  }
  return shape;
}

}  // namespace cinch::tools
