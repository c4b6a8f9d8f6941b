#include <algorithm>
#include <array>
#include <cmath>

#include "core/error.h"
#include "core/text.h"
#include "core/transformed.h"
#include "core/yaml.h"
#include "model/sizing.h"
#include "tools/convert/hf_config.h"

namespace cinch::tools::convert {
namespace {

// One value, or the shortest list that gives these when it is repeated.
std::string as_pattern(const Keys& values) {
  int64_t period = 1;
  while (std::ssize(values) % period != 0 || !std::equal(values.begin() + period, values.end(), values.begin()))
    ++period;
  return period == 1 ? values.front() : "[" + join(std::span(values).first(period), ", ") + "]";
}

bool has_rope(ForeignConfig& config, const Family& family, int64_t layer) {
  if (!family.has("no_rope_layer_interval")) return true;
  const int64_t interval = config.integer("no_rope_layer_interval");
  // Despite its name, it has 1 for a layer with RoPE.
  if (config.has("no_rope_layers")) return config.integer(fmt::format("no_rope_layers.{}", layer)) != 0;
  return interval == 0 || (layer + 1) % interval != 0;
}

// Zero for none.
int64_t window_in_force(ForeignConfig& config, const Family& family) {
  if (family.windows == Windows::None) return 0;
  const int64_t window = config.integer("sliding_window", 0);
  return !family.has("use_sliding_window") || config.flag("use_sliding_window", false) ? window : 0;
}

bool slides_by_default(ForeignConfig& config, const Family& family, int64_t layer) {
  switch (family.windows) {
    case Windows::FromMaxWindowLayers:
      return layer >= config.integer("max_window_layers");
    case Windows::LayersWithoutRope:
      return !has_rope(config, family, layer);
    case Windows::AllButEveryFourth:
      return (layer + 1) % 4 != 0;
    case Windows::AllLayers:
    case Windows::None:
      break;
  }
  return true;
}

std::vector<int64_t> read_windows(ForeignConfig& config, const Family& family, int64_t layers) {
  const int64_t window = window_in_force(config, family);
  std::vector<int64_t> windows;
  for (int64_t layer = 0; layer < layers; ++layer) {
    windows.push_back(slides_by_default(config, family, layer) ? window : 0);
    if (!config.has("layer_types")) continue;
    const std::string key = fmt::format("layer_types.{}", layer);
    const std::string type = config.text(key);
    if (family.has_layer_types()) windows.back() = type == "sliding_attention" ? window : 0;
    if (type == (windows.back() > 0 ? "sliding_attention" : "full_attention")) continue;
    config.refuse(key, fmt::format("by its other keys, this {} has {} there", family.model_type,
                                   windows.back() > 0 ? "a sliding window" : "full attention"));
    config.check();
  }
  return windows;
}

// The factor on YaRN's cosines and sines, if it is not the usual one.
std::optional<double> yarn_gain(ForeignConfig& config, const std::string& section, double factor) {
  const double over = config.real(section + ".mscale", 0);
  const double under = config.real(section + ".mscale_all_dim", 0);
  if (config.has(section + ".attention_factor")) return config.real(section + ".attention_factor");
  if (over == 0 || under == 0) return std::nullopt;
  return (1 + 0.1 * over * std::log(factor)) / (1 + 0.1 * under * std::log(factor));
}

// Returns its kind, as model.rope names it. All layers share the constants.
std::string read_scaling(ForeignConfig& config, const std::string& section, ResolvedSettings& out) {
  config.require(section + ".partial_rotary_factor", "1", "cinch's RoPE covers the whole head");
  std::string kind = config.text(section + ".rope_type", config.text(section + ".type", "default"));
  if (kind == "default") return "plain";
  if (kind != "linear" && kind != "llama3" && kind != "yarn") {
    config.refuse(section, "cinch scales RoPE only as linear, llama3 or yarn");
    return "plain";
  }
  const auto set = [&](const std::string& name, const std::string& value) {
    const std::string key = "model.rope_scaling." + name;
    if (out.find(key).value_or(value) != value) config.refuse(section, "cinch's layers share their RoPE scaling");
    out.set(key, value);
  };
  const int64_t context = config.integer("max_position_embeddings");
  const int64_t original = config.integer("original_max_position_embeddings",
                                          config.integer(section + ".original_max_position_embeddings", context));
  const double stretch = static_cast<double>(context) / static_cast<double>(original);
  const double factor = config.real(section + ".factor", kind == "yarn" ? std::optional(stretch) : std::nullopt);
  set("factor", number_yaml(factor));
  if (kind == "linear") return kind;
  set("original_length", std::to_string(original));
  if (kind == "llama3") {
    for (const char* name : {"low_freq_factor", "high_freq_factor"})
      set(name, number_yaml(config.real(section + "." + name)));
    return kind;
  }
  set("beta_fast", number_yaml(config.real(section + ".beta_fast", 32)));
  set("beta_slow", number_yaml(config.real(section + ".beta_slow", 1)));
  set("truncate", config.flag(section + ".truncate", true) ? "true" : "false");
  if (const std::optional<double> gain = yarn_gain(config, section, factor))
    set("attention_factor", number_yaml(*gain));
  return kind;
}

struct LayerRope {
  std::string kind;
  double theta;
};

// Published files have rope_theta and rope_scaling, and `transformers` 5 writes both in rope_parameters.
LayerRope read_rope(ForeignConfig& config, const Family& family, bool slides, ResolvedSettings& out) {
  std::string section = "rope_parameters";
  double theta = config.real("rope_theta", family.default_theta());  // It may be null.
  if (family.has_rope_by_layer_type) {
    section += slides ? ".sliding_attention" : ".full_attention";
    if (slides) theta = family.default_theta();
    theta = config.real(section + ".rope_theta", theta);
    if (slides) return {read_scaling(config, section, out), theta};
    if (config.has("rope_scaling")) config.ignore("", {section});
  }
  if (config.has("rope_scaling")) section = "rope_scaling";
  return {read_scaling(config, section, out), config.real(section + ".rope_theta", theta)};
}

}  // namespace

void read_windows_and_rope(ForeignConfig& config, const Family& family, ResolvedSettings& out) {
  const int64_t layers = config.integer("num_hidden_layers");
  if (layers < 1 || layers > model::kMaxLayers) return;  // Checking the settings refuses that.
  const std::vector<int64_t> windows = read_windows(config, family, layers);
  std::array<std::optional<LayerRope>, 2> ropes;  // Without a window, and with one.
  Keys kinds;
  Keys thetas;
  for (int64_t layer = 0; layer < layers; ++layer) {
    std::optional<LayerRope>& rope = ropes.at(family.has_rope_by_layer_type && windows[layer] > 0 ? 1 : 0);
    if (!rope) rope = read_rope(config, family, windows[layer] > 0, out);
    kinds.push_back(has_rope(config, family, layer) ? rope->kind : "none");
    thetas.push_back(number_yaml(rope->theta));
  }
  if (ropes[1] && !config.has("rope_parameters.sliding_attention") &&
      ropes[1]->theta != config.real("rope_theta", family.default_theta())) {
    config.note("rope_theta",
                fmt::format("as in transformers 5, layers with a window have {} instead", ropes[1]->theta));
  }
  if (std::ranges::max(windows) > 0) {
    out.set("model.window", as_pattern(transformed(windows, [](int64_t window) { return std::to_string(window); })));
  }
  if (as_pattern(kinds) != "plain") out.set("model.rope", as_pattern(kinds));
  out.set("model.rope_theta", as_pattern(thetas));
}

}  // namespace cinch::tools::convert
