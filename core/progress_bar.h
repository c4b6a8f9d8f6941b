#pragma once

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <string>

#include "core/text.h"

namespace cinch::tools {

// Progress through many bytes: a line that redraws itself on a terminal, and one every few seconds in a file.
class ProgressBar {
 public:
  // `verb` starts each line, as in "copied 1.00 GiB of ...". With `amount`, it counts something else than bytes.
  // A `total` of zero is not known.
  ProgressBar(std::FILE* log, std::string verb, int64_t total, std::string (*amount)(int64_t) = as_bytes);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void add(int64_t bytes);
  double seconds() const;

 private:
  std::FILE* log_;
  std::string verb_;
  int64_t total_;
  std::string (*amount_)(int64_t);
  bool redraws_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  int64_t done_ = 0;
  double shown_at_ = 0;
};

}  // namespace cinch::tools
