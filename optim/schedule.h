#pragma once

#include <cstdint>

#include "core/settings.h"

namespace cinch::optim {

// The learning rate from step `start` to `steps`: a linear rise from zero over `warmup` steps, then the kind's curve.
struct Schedule {
  enum class Kind { Constant, Power, Cosine, WarmupStableDecay, Linear };

  Kind kind = Kind::Constant;
  double peak = 0;
  int64_t steps = 0;
  int64_t warmup = 0;
  int64_t decay = 0;           // The last steps, over which WarmupStableDecay falls linearly.
  double final_ratio = 0;      // The learning rate at `steps`, over the peak.
  double a = 0, b = 0, c = 0;  // Power: min(peak, a * (t * c)^b).
  int64_t start = 0;
  bool starts_at_branch = false;  // A job then sets `start`.
  double warmup_share = 0;        // If not zero, lay_out() sets `warmup` by it. Likewise the next.
  double decay_share = 0;

  static Keys keys();
  static double read_peak(Settings& settings);
  static Schedule read(Settings& settings, int64_t steps);

  void lay_out(int64_t first, int64_t last);
  // The learning rate of the step that follows `finished` others.
  double lr(int64_t finished) const;
};

}  // namespace cinch::optim
