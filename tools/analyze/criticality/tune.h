#pragma once

#include <map>

#include "tools/analyze/criticality/measure.h"
#include "train/setup/settings.h"

namespace cinch::tools::criticality {

struct Tuning {
  std::map<std::string, double> stds;  // By tensor, as model.scaling.stds takes them.
  std::vector<double> targets;         // For each row, what it is to add. NaN where that is not what was tuned.
  std::vector<std::string> warnings;
};

// Visits the random tensors in forward order, and sets each one's standard deviation from what `trials` measure with
// those before it set. `added` is G: the variance that the branches of each kind are to add in all.
Tuning tune(Stack stack, device::Backend& backend, const Trials& trials, double added);

// A settings file that stands alone: the model in full with these standard deviations, and what else `given` sets, but
// `output`.
std::string tuned_settings(const SettingsNode& given, const train::RunSettings& run, const Tuning& tuning);

// How every such file starts.
inline constexpr const char* kTunedMark =
    "# Initial scales from cinch analyze --tune, for this shape of model alone.\n";

}  // namespace cinch::tools::criticality
