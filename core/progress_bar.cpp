#include "core/progress_bar.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

namespace cinch {

bool ProgressLine::is_due() const { return seconds_since(shown_at_) >= (redraws_ ? 0.2 : 5); }

void ProgressLine::show(const std::string& progress) {
  shown_at_ = Clock::now();
  if (!redraws_) return say(progress);
  drawn_ = progress;
  write(kClearLine + drawn_);
}

void ProgressLine::say(const std::string& line) const {
  write(fmt::format("{}{}\n{}", drawn_.empty() ? "" : kClearLine, line, drawn_));
}

void ProgressLine::write(const std::string& text) const {
  if (log_ == nullptr) return;
  std::fputs(text.c_str(), log_);
  std::fflush(log_);
}

void ProgressLine::end(const char* ending) {
  if (!drawn_.empty()) write(ending);
  drawn_.clear();
}

ProgressBar::ProgressBar(std::FILE* log, std::string verb, int64_t total, std::string (*amount)(int64_t))
    : line_(log, log != nullptr && isatty(fileno(log)) != 0), verb_(std::move(verb)), total_(total), amount_(amount) {}

void ProgressBar::add(int64_t bytes) {
  done_ += bytes;
  if (done_ == 0 || !line_.is_due()) return;
  const double now = seconds();
  const std::string throughput = amount_(static_cast<int64_t>(static_cast<double>(done_) / now));
  if (total_ <= 0) return line_.show(fmt::format("{} {}, {}/s", verb_, amount_(done_), throughput));
  const double part = std::min(1.0, static_cast<double>(done_) / static_cast<double>(total_));
  line_.show(fmt::format("{} {} of {} ({:.0f}%), {}/s, {} left", verb_, amount_(done_), amount_(total_), 100 * part,
                         throughput, as_duration(now / part - now)));
}

}  // namespace cinch
