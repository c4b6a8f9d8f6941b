#pragma once

#include <memory>
#include <vector>

#include "device/backend.h"
#include "parallel/plan/program.h"

namespace cinch::parallel {

// What a rank is doing.
struct Activity {
  int event = Action::kStart;  // As in Action.
  int op = -1;                 // Of the program that has such events.
  bool waiting = false;

  bool operator==(const Activity&) const = default;
};

struct Span {
  Activity activity;
  double start = 0;
  double seconds = 0;
  double thread_seconds = 0;
};

// Times a rank's activities as the device runs them.
class Tracer {
 public:
  // Unless `by_op`, the ops of a pass are one activity.
  Tracer(device::Backend& backend, bool by_op) : stopwatch_(backend.make_stopwatch()), by_op_(by_op) {}

  void enter(Activity activity) {
    if (!by_op_) activity.op = -1;
    if (!activities_.empty() && activities_.back() == activity) return;
    activities_.push_back(activity);
    stopwatch_->mark();
  }

  // Ends the last one, and waits for the device.
  std::vector<Span> finish() {
    stopwatch_->mark();
    const std::vector<device::Stopwatch::Instant> at = stopwatch_->read();
    std::vector<Span> spans;
    for (size_t i = 0; i < activities_.size(); ++i) {
      spans.push_back({activities_[i], at[i].wall, at[i + 1].wall - at[i].wall, at[i + 1].thread - at[i].thread});
    }
    return spans;
  }

 private:
  std::unique_ptr<device::Stopwatch> stopwatch_;
  bool by_op_;
  std::vector<Activity> activities_;
};

}  // namespace cinch::parallel
