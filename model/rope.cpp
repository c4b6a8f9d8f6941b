#include "model/rope.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "core/error.h"
#include "model/sizing.h"

namespace cinch::model {
namespace {

constexpr std::array kRopeKinds{"plain", "none", "linear", "llama3", "yarn"};
constexpr RealLimits kRopeConstants{.min = 1e-6, .max = 1e6};

void read_constants(Settings& settings, Rope& rope) {
  if (rope.kind == Rope::Kind::Plain || rope.kind == Rope::Kind::None) return;
  const std::string prefix = "model.rope_scaling.";
  rope.factor = settings.real(prefix + "factor", {.min = 1, .max = 1e6});
  if (rope.kind == Rope::Kind::Linear) return;
  rope.original_length = settings.integer(prefix + "original_length", {});
  const auto ordered = [&](const std::string& low, double usual_low, const std::string& high, double usual_high) {
    const double lower = settings.real(prefix + low, kRopeConstants, usual_low);
    const double higher = settings.real(prefix + high, kRopeConstants, usual_high);
    if (higher <= lower) settings.refuse(prefix + high, fmt::format("must be above {} = {}", low, lower));
    return std::pair(lower, higher);
  };
  if (rope.kind == Rope::Kind::Llama3) {
    std::tie(rope.low_freq_factor, rope.high_freq_factor) = ordered("low_freq_factor", 1, "high_freq_factor", 4);
    return;
  }
  if (rope.theta <= 1) settings.refuse("model.rope_theta", "yarn needs frequencies that fall; raise it above 1");
  std::tie(rope.beta_slow, rope.beta_fast) = ordered("beta_slow", 1, "beta_fast", 32);
  rope.truncate = settings.flag(prefix + "truncate", true);
  // The default is not recorded, so that it follows the factor in a changed copy of the settings.
  const std::string key = prefix + "attention_factor";
  rope.attention_factor = settings.has(key) ? settings.real(key, kRopeConstants) : 1 + 0.1 * std::log(rope.factor);
}

// How much of a pair's frequency is scaled, from 0 to 1. Both ramps go by its turns within the original length:
// Llama 3's is linear in those, and YaRN's in the pair's number.
double scaled_share(const Rope& rope, int64_t head_size, int64_t pair, double frequency) {
  const double turns_per_radian = static_cast<double>(rope.original_length) / (2 * std::numbers::pi);
  if (rope.kind == Rope::Kind::Llama3) {
    const double below = rope.high_freq_factor - frequency * turns_per_radian;
    return std::clamp(below / (rope.high_freq_factor - rope.low_freq_factor), 0.0, 1.0);
  }
  if (rope.kind != Rope::Kind::Yarn) return rope.kind == Rope::Kind::Linear ? 1 : 0;
  const auto size = static_cast<double>(head_size);
  const auto pair_with = [&](double turns) {
    return size / 2 * std::log(turns_per_radian / turns) / std::log(rope.theta);
  };
  const double fast = pair_with(rope.beta_fast);
  const double slow = pair_with(rope.beta_slow);
  const double first = std::max(rope.truncate ? std::floor(fast) : fast, 0.0);
  const double last = std::min(rope.truncate ? std::ceil(slow) : slow, size - 1);
  return std::clamp((static_cast<double>(pair) - first) / (last == first ? 0.001 : last - first), 0.0, 1.0);
}

}  // namespace

Keys Rope::keys() {
  Keys keys{"model.rope", "model.rope_theta"};
  for (const char* name : {"factor", "original_length", "low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow",
                           "attention_factor", "truncate"}) {
    keys.push_back(std::string("model.rope_scaling.") + name);
  }
  return keys;
}

std::vector<Rope> Rope::read(Settings& settings, int64_t layers) {
  const Keys names(kRopeKinds.begin(), kRopeKinds.end());
  const Keys kinds =
      by_layer(settings, "model.rope", layers,
               settings.is_list("model.rope") ? settings.choices("model.rope", names)
                                              : Keys{settings.choice("model.rope", names, ", or a list of them")});
  const char* theta = "model.rope_theta";
  const std::vector<double> thetas = by_layer(
      settings, theta, layers,
      settings.is_list(theta) ? settings.reals(theta, kPositive) : std::vector{settings.real(theta, kPositive, 10000)});
  std::vector<Rope> ropes;
  for (int64_t layer = 0; layer < layers; ++layer) {
    ropes.push_back({static_cast<Kind>(std::ranges::find(names, kinds[layer]) - names.begin()), thetas[layer]});
    read_constants(settings, ropes.back());
  }
  for (const std::string& key : keys()) {
    if (!settings.has(key) || settings.resolved().find(key)) continue;
    settings.refuse(key, "no layer's kind of model.rope uses it; choose one that does, or remove it");
  }
  return ropes;
}

const char* Rope::kind_name() const { return kRopeKinds.at(static_cast<size_t>(kind)); }

std::string Rope::description() const {
  if (kind == Kind::Plain || kind == Kind::None) return kind_name();
  std::string scaled = fmt::format("{} by {}", kind_name(), factor);
  if (kind == Kind::Linear) return scaled;
  return fmt::format("{} from {} ({})", scaled, original_length,
                     kind == Kind::Llama3
                         ? fmt::format("{} to {}", low_freq_factor, high_freq_factor)
                         : fmt::format("{} to {}{}, times {}", beta_slow, beta_fast, truncate ? "" : " untruncated",
                                       static_cast<float>(attention_factor)));
}

std::vector<double> Rope::frequencies(int64_t head_size) const {
  std::vector<double> all(head_size / 2);
  for (int64_t pair = 0; pair < std::ssize(all) && kind != Kind::None; ++pair) {
    const double plain = std::pow(theta, -static_cast<double>(pair) / static_cast<double>(all.size()));
    all[pair] = std::lerp(plain, plain / factor, scaled_share(*this, head_size, pair, plain));
  }
  return all;
}

}  // namespace cinch::model
