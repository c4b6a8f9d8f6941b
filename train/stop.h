#pragma once

#include <atomic>
#include <chrono>
#include <optional>
#include <string>

#include "distributed/monitor/monitor.h"

namespace cinch::train {

// When one rank thinks that the job should stop, and whether there is time to finish the step. Times are in seconds.
class StopRule {
 public:
  using Clock = std::chrono::steady_clock;

  // A zero budget is none.
  StopRule(const distributed::Monitor& monitor, double grace, Clock::time_point start, double budget)
      : monitor_(monitor), grace_(grace), start_(start), budget_(budget) {}

  // Before each step: how long it is likely to take, or zero, and how long a save.
  void expect(double step_seconds, double save_seconds);
  // Why no further step should begin. Empty if one should. Any thread may ask.
  std::string cause() const;
  // During a step.
  bool must_abandon() const;

 private:
  double since_start(Clock::time_point time) const { return std::chrono::duration<double>(time - start_).count(); }
  double likely_end() const;

  const distributed::Monitor& monitor_;
  double grace_;
  Clock::time_point start_;
  double budget_;
  std::atomic<double> step_end_ = 0;
  std::atomic<double> reserve_ = 0;
};

inline constexpr const char* kBudgetCause = "train.stop_after_minutes";

}  // namespace cinch::train
