#include "train/stop.h"

#include <algorithm>

namespace cinch::train {

// A save under way must end first, and disks have bad days.
void StopRule::expect(double step_seconds, double save_seconds) {
  step_end_ = since_start(Clock::now()) + step_seconds;
  reserve_ = 2 * save_seconds;
}

double StopRule::likely_end() const { return std::max(step_end_.load(), since_start(Clock::now())); }

std::string StopRule::cause() const {
  if (const auto request = monitor_.stop_request()) return request->cause;
  return budget_ > 0 && likely_end() + reserve_ > budget_ ? kBudgetCause : "";
}

// An abandoned step still has its messages to send, so it gets no more than half of the grace.
bool StopRule::must_abandon() const {
  const auto request = monitor_.stop_request();
  if (request && request->is_urgent) return true;
  if (request && likely_end() + std::max(reserve_.load(), grace_ / 2) > since_start(request->since) + grace_)
    return true;
  return budget_ > 0 && likely_end() + reserve_ > budget_;
}

}  // namespace cinch::train
