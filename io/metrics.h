#pragma once

#include <cstdint>
#include <optional>

#include "io/files.h"

namespace cinch::io {

struct StepMetrics {
  int64_t step = 0;
  double loss = 0;
  double grad_norm = 0;
  double lr = 0;
  int64_t tokens = 0;
  double step_seconds = 0;
  double tokens_per_second = 0;
  double flops_per_second = 0;
  int64_t peak_memory_bytes = 0;
  bool skipped = false;
  std::optional<double> valid_loss;
};

// metrics.jsonl: one line per step, each step once. A value that is not finite is written as null.
class MetricsLog {
 public:
  // Keeps the lines up to `step`, and drops what a run that died wrote after its last checkpoint.
  MetricsLog(const fs::path& path, int64_t step);

  void append(const StepMetrics& metrics);
  void sync() { file_.sync(); }

 private:
  OutputFile file_;
};

}  // namespace cinch::io
