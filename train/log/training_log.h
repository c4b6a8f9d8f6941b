#pragma once

#include <cstdint>
#include <cstdio>
#include <optional>
#include <string>

#include "core/progress_bar.h"
#include "io/run/metrics.h"
#include "train/setup/settings.h"

namespace cinch::train {

// The job's log, with each step's figures beside a bar on a terminal, and in plain lines in a file.
class TrainingLog {
 public:
  // `file` is null on the ranks that stay silent. The settings must outlive it.
  TrainingLog(const LoopSettings& settings, std::FILE* file);

  // A line that stays.
  void say(const std::string& line) const { line_.say(line); }
  // Shows that the step after `done` is under way, since it may take long.
  void begin(int64_t done);
  void step(const io::StepMetrics& metrics);
  // The part of step() that gives the validation loss and the tasks' scores.
  void validation(const io::StepMetrics& metrics) const;

 private:
  std::string figures(const io::StepMetrics& metrics) const;
  std::string as_bar(const io::StepMetrics& metrics) const;
  std::string as_line(const io::StepMetrics& metrics) const;

  const LoopSettings& settings_;
  std::optional<int> bar_columns_;  // None for plain lines.
  ProgressLine line_;
  int64_t steps_seen_ = 0;
  double seconds_per_step_ = 0;  // A running mean that includes validation and saving.
  Clock::time_point last_step_;
};

}  // namespace cinch::train
