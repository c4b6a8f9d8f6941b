#include "core/progress_bar.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

namespace cinch::tools {
namespace {

constexpr double kRedrawSeconds = 0.2;
constexpr double kLineSeconds = 5;
constexpr const char* kClearLine = "\r\x1b[K";

}  // namespace

ProgressBar::ProgressBar(std::FILE* log, std::string verb, int64_t total, std::string (*amount)(int64_t))
    : log_(log), verb_(std::move(verb)), total_(total), amount_(amount), redraws_(isatty(fileno(log)) != 0) {}

ProgressBar::~ProgressBar() {
  if (redraws_ && shown_at_ > 0) std::fputs(kClearLine, log_);
}

double ProgressBar::seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
}

void ProgressBar::add(int64_t bytes) {
  done_ += bytes;
  const double now = seconds();
  if (done_ == 0 || now - shown_at_ < (redraws_ ? kRedrawSeconds : kLineSeconds)) return;
  shown_at_ = now;
  const std::string rate = amount_(static_cast<int64_t>(static_cast<double>(done_) / now));
  std::string line = fmt::format("{} {}, {}/s", verb_, amount_(done_), rate);
  if (total_ > 0) {
    const double part = std::min(1.0, static_cast<double>(done_) / static_cast<double>(total_));
    line = fmt::format("{} {} of {} ({:.0f}%), {}/s, {} left", verb_, amount_(done_), amount_(total_), 100 * part, rate,
                       as_duration(now / part - now));
  }
  std::fputs((redraws_ ? kClearLine + line : line + "\n").c_str(), log_);
  std::fflush(log_);
}

}  // namespace cinch::tools
