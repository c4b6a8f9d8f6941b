#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <vector>

#include "parallel/runtime/executor.h"
#include "train/log/training_log.h"
#include "train/setup/job.h"

namespace cinch::train {

// The ranks that are much slower at their own work than the plan and the others suggest, and by what factor. `busy` is
// each rank's seconds in passes, without its waits, in one step. `known` keeps them, so each is named once a slow
// spell.
std::vector<std::pair<int, double>> new_stragglers(const parallel::Plan& plan, std::span<const double> busy,
                                                   std::set<int>& known);

// What a job reports of a step that it has timed. All methods are collective.
class TimingReport {
 public:
  // All arguments must outlive it.
  TimingReport(const Job& job, distributed::World& world, TrainingLog& log) : job_(job), world_(world), log_(log) {}

  // Refuses to trace or profile over a file that cinch did not write.
  void check_files() const;
  void report_slow_ranks(int64_t step, const std::vector<parallel::Span>& spans);
  // trace.json, in which the first replica, or as many as make a few ranks, stand for all.
  void write_trace(int64_t step, const std::vector<parallel::Span>& spans);
  // profile.json, from the profile that the device has begun.
  void write_profile();

 private:
  const Job& job_;
  distributed::World& world_;
  TrainingLog& log_;
  std::set<int> stragglers_;
};

}  // namespace cinch::train
