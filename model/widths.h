#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace cinch::model {

// The values of model.widths.shape, the default first.
inline std::vector<std::string> width_shapes() { return {"bowtie", "diamond", "growing", "shrinking", "constant"}; }

inline constexpr double kUsualWaist = 0.75;
// The layer at that share of a depth of 3 or more, counted from 1, and not an end.
int64_t waist_layer(double share, int64_t layers);

// Widths that change geometrically between a narrowest and a widest, with the parameter budget of `layers` layers of
// the reference width.
struct WidthProfile {
  int64_t reference_width = 0;
  int64_t layers = 0;
  // Counted from 1. It is the narrowest, and any end that it is not is the widest; or the reverse, for a peak.
  int64_t turning_layer = 0;
  bool turns_at_peak = false;
  double narrowest_ratio = 0;  // Over the reference width, at most 1.
  int64_t quantum = 0;
  // The paper's code matches the budget first, and then rounds, which a coarse quantum throws off by several percent.
  bool matches_before_rounding = false;
  double kv_ratio = 1;   // Key/value heads per query head.
  double mlp_ratio = 4;  // The MLP's inner size over the layer's width, summed over experts.
  int64_t experts = 0;
  double attention_ratio = 1;  // Query heads times their size, over the layer's width.
  int mlp_matrices = 3;
};

// Each is a multiple of the quantum.
std::vector<int64_t> solve_widths(const WidthProfile& profile);

}  // namespace cinch::model
