#include "model/widths.h"

#include <algorithm>
#include <cmath>

#include "core/transformed.h"

namespace cinch::model {
namespace {

using RealWidths = std::vector<double>;

RealWidths widths_up_to(const WidthProfile& profile, double widest) {
  const double narrowest = profile.narrowest_ratio * static_cast<double>(profile.reference_width);
  const int64_t turn = profile.turning_layer;
  RealWidths widths;
  for (int64_t layer = 1; layer <= profile.layers; ++layer) {
    const int64_t span = std::max<int64_t>(1, layer < turn ? turn - 1 : profile.layers - turn);
    const double towards_end = static_cast<double>(std::abs(layer - turn)) / static_cast<double>(span);
    widths.push_back(narrowest * std::pow(widest / narrowest, profile.turns_at_peak ? 1 - towards_end : towards_end));
  }
  return widths;
}

RealWidths in_quanta(const WidthProfile& profile, double widest, double factor) {
  const auto quantum = static_cast<double>(profile.quantum);
  return transformed(widths_up_to(profile, widest), [&](double width) {
    // Rounding error must not decide a tie, which whole ends meet whenever they lie midway between two multiples.
    return std::nearbyint(std::nearbyint(width * factor / quantum * 1e9) / 1e9) * quantum;
  });
}

// The paper leaves out two blocks as unused: the first layer's q, k and v columns, and the last MLP's output rows,
// beyond the reference width.
double budget(const WidthProfile& profile, const RealWidths& widths) {
  const double qkv = profile.attention_ratio * (1 + 2 * profile.kv_ratio);
  const double square = qkv + profile.attention_ratio + profile.mlp_matrices * profile.mlp_ratio;
  double total = 0;
  for (const double width : widths) {
    total += square * width * width + static_cast<double>(profile.experts) * width;
  }
  const auto beyond = [&](double width) {
    return std::max(width - static_cast<double>(profile.reference_width), 0.0) * width;
  };
  return total - qkv * beyond(widths.front()) - profile.mlp_ratio * beyond(widths.back());
}

}  // namespace

int64_t waist_layer(double share, int64_t layers) {
  return std::clamp<int64_t>(std::llrint(share * static_cast<double>(layers)), 2, layers - 1);
}

std::vector<int64_t> solve_widths(const WidthProfile& profile) {
  const auto reference = static_cast<double>(profile.reference_width);
  const double target = budget(profile, RealWidths(profile.layers, reference));
  const bool as_paper = profile.matches_before_rounding;
  const auto excess = [&](double widest) {
    return budget(profile, as_paper ? widths_up_to(profile, widest) : in_quanta(profile, widest, 1)) - target;
  };
  // The budget grows with the widest, which lies between the reference width and where it alone would spend it.
  double low = reference;
  double high = reference * static_cast<double>(profile.layers);
  for (int halving = 0; halving < 100; ++halving) {
    const double middle = (low + high) / 2;
    (excess(middle) < 0 ? low : high) = middle;
  }
  const RealWidths widths = as_paper ? in_quanta(profile, low, std::nearbyint(low) / low)
                                     : in_quanta(profile, -excess(low) < excess(high) ? low : high, 1);
  return transformed(widths, [](double width) -> int64_t { return std::llrint(width); });
}

}  // namespace cinch::model
