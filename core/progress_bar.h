#pragma once

#include <cstdint>
#include <cstdio>
#include <string>

#include "core/clock.h"
#include "core/text.h"

namespace cinch {

// A log that shows progress: in a last line that redraws itself on a terminal, and in plain lines in a file.
class ProgressLine {
 public:
  // With a null `log` it is silent.
  ProgressLine(std::FILE* log, bool redraws) : log_(log), redraws_(redraws) {}
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() { keep(); }

  // Whether it is time for the next show().
  bool is_due() const;
  void show(const std::string& progress);
  // A line that stays, above the one that redraws itself.
  void say(const std::string& line) const;
  // Each ends the line that redraws itself.
  void keep() { end("\n"); }
  void erase() { end(kClearLine); }

 private:
  static constexpr const char* kClearLine = "\r\x1b[K";

  void write(const std::string& text) const;
  void end(const char* ending);

  std::FILE* log_;
  bool redraws_;
  std::string drawn_;
  Clock::time_point shown_at_ = Clock::now();
};

// Progress through many bytes, with the throughput and the time that is left.
class ProgressBar {
 public:
  // `verb` starts each line, as in "copied 1.00 GiB of ...". With `amount`, it counts something else than bytes.
  // A `total` of zero is not known.
  ProgressBar(std::FILE* log, std::string verb, int64_t total, std::string (*amount)(int64_t) = as_bytes);
  ~ProgressBar() { line_.erase(); }

  void add(int64_t bytes);
  double seconds() const { return seconds_since(start_); }

 private:
  ProgressLine line_;
  std::string verb_;
  int64_t total_;
  std::string (*amount_)(int64_t);
  Clock::time_point start_ = Clock::now();
  int64_t done_ = 0;
};

}  // namespace cinch
