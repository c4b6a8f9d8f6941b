#include "io/run/blow_ups.h"

#include <algorithm>

#include "core/median.h"

namespace cinch::io {
namespace {

constexpr size_t kMedianSteps = 15;

// A height above the lowest level. The nats are for losses near zero.
struct Margin {
  double factor;
  double nats;

  double above(double level) const { return factor * level + nats; }
};

constexpr Margin kRisen{1.1, 0.05};
constexpr Margin kOneStepRisen{1.25, 0.25};
constexpr Margin kRemembered{1.5, 1};

}  // namespace

void BlowUps::add(int64_t step, double loss) {
  recent_.push_back(loss);
  if (recent_.size() > kMedianSteps) recent_.pop_front();
  const double level = median_of({recent_.begin(), recent_.end()});
  lowest_level_ = std::min(lowest_level_, level);
  const bool was_up = !steps_.empty() && steps_.back().end == kNoEnd;
  if (level > kRisen.above(lowest_level_) || loss > kOneStepRisen.above(lowest_level_)) {
    if (!was_up) steps_.push_back({last_good_step_, kNoEnd});
    highest_level_ = was_up ? std::max(highest_level_, level) : level;
  } else if (loss <= kRisen.above(lowest_level_)) {
    last_good_step_ = step;
    if (was_up) steps_.back().end = step;
    if (was_up && highest_level_ <= kRemembered.above(lowest_level_)) steps_.pop_back();
  }
}

}  // namespace cinch::io
