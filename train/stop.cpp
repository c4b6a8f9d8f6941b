#include "train/stop.h"

namespace cinch::train {

// A save under way must end first, and disks have bad days.
void StopRule::expect(double step_seconds, double save_seconds) {
  step_end_ = seconds_since(start_) + step_seconds;
  reserve_ = 2 * save_seconds;
}

std::optional<StopCause> StopRule::cause() const {
  if (const auto request = monitor_.stop_request()) return StopCause{false, request->cause};
  return is_over_budget() ? std::optional(StopCause{}) : std::nullopt;
}

// The update is yet to come, and is given as long as a step.
bool StopRule::may_stop(double step_seconds) const {
  return monitor_.stop_request().has_value() || is_over_budget(2 * step_seconds);
}

// An abandoned step still has its messages to send, so it gets no more than half of the grace.
bool StopRule::must_abandon() const {
  const auto request = monitor_.stop_request();
  if (request && request->is_urgent) return true;
  if (request &&
      likely_end() + std::max(reserve_.load(), grace_ / 2) > seconds_between(start_, request->since) + grace_)
    return true;
  return is_over_budget();
}

}  // namespace cinch::train
