#pragma once

#include <algorithm>
#include <atomic>
#include <optional>
#include <string>

#include "distributed/monitor/monitor.h"

namespace cinch::train {

struct StopCause {
  bool is_budget = true;  // Or else a request.
  std::string text = "train.stop_after_minutes";

  auto fields() { return std::tie(is_budget, text); }
};

// When one rank thinks that the job should stop, and whether there is time to finish the step. Times are in seconds.
class StopRule {
 public:
  // A zero budget is none.
  StopRule(const distributed::Monitor& monitor, double grace, Clock::time_point start, double budget)
      : monitor_(monitor), grace_(grace), start_(start), budget_(budget) {}

  // Before each step: how long it is likely to take, or zero, and how long a save.
  void expect(double step_seconds, double save_seconds);
  // Why no further step should begin. Nothing if one should. Any thread may ask.
  std::optional<StopCause> cause() const;
  // Late in a step: whether cause() may hold before the next, which takes about `step_seconds`.
  bool may_stop(double step_seconds) const;
  // During a step.
  bool must_abandon() const;

 private:
  double likely_end() const { return std::max(step_end_.load(), seconds_since(start_)); }
  bool is_over_budget(double more = 0) const { return budget_ > 0 && likely_end() + more + reserve_ > budget_; }

  const distributed::Monitor& monitor_;
  double grace_;
  Clock::time_point start_;
  double budget_;
  std::atomic<double> step_end_ = 0;
  std::atomic<double> reserve_ = 0;
};

}  // namespace cinch::train
