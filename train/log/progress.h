#pragma once

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <optional>
#include <string>

#include "io/run/metrics.h"

namespace cinch::train {

// The job's log: a bar that redraws itself on a terminal, plain lines in a file.
class Progress {
 public:
  struct Options {
    std::FILE* file = nullptr;       // Null on the ranks that stay silent.
    std::optional<int> bar_columns;  // None for plain lines.
    int64_t line_every = 0;          // Steps between plain lines; zero for one every few seconds.
    int64_t steps = 0;
    int64_t last_step = 0;  // Of this job.
  };

  explicit Progress(const Options& options) : options_(options) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  // A line that stays.
  void say(const std::string& line);
  // Shows that the step after `done` is under way, since it may take long.
  void begin(int64_t done);
  void step(const io::StepMetrics& metrics);

 private:
  using Clock = std::chrono::steady_clock;

  void write(const std::string& text) const;
  std::string figures(const io::StepMetrics& metrics) const;
  void draw_bar(const io::StepMetrics& metrics);

  Options options_;
  std::string bar_;  // As last drawn.
  int64_t steps_seen_ = 0;
  double seconds_per_step_ = 0;  // A running mean that includes validation and saving.
  Clock::time_point last_step_;
  Clock::time_point last_shown_;
};

}  // namespace cinch::train
