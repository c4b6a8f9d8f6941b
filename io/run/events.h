#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "io/file/files.h"

namespace cinch::io {

// Those that cinch wrote.
std::vector<fs::path> event_files(const fs::path& folder);

// TensorBoard's event files in a run's folder: one for each job, since a reader that is running only looks ahead.
class EventLog {
 public:
  using Scalar = std::pair<std::string, float>;

  // Drops what earlier jobs wrote after `step`, and tells a running TensorBoard to forget it.
  EventLog(const fs::path& folder, int64_t step);

  // The last step that the files held then.
  int64_t kept_step() const { return kept_step_; }
  void append(int64_t step, std::span<const Scalar> scalars);

 private:
  EventLog(const fs::path& folder, const std::vector<fs::path>& earlier, int64_t step);

  OutputFile file_;
  int64_t kept_step_ = 0;
};

}  // namespace cinch::io
