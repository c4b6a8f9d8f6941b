#include "train/log/progress.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/text.h"

namespace cinch::train {
namespace {

constexpr const char* kClearLine = "\r\x1b[K";
constexpr auto kBetweenLines = std::chrono::seconds(5);
constexpr auto kBetweenRedraws = std::chrono::milliseconds(100);
constexpr int64_t kStepsAveraged = 200;

}  // namespace

Progress::~Progress() {
  if (!bar_.empty()) write("\n");
}

void Progress::write(const std::string& text) const {
  if (options_.file == nullptr) return;
  std::fputs(text.c_str(), options_.file);
  std::fflush(options_.file);
}

void Progress::say(const std::string& line) {
  write(fmt::format("{}{}\n{}", bar_.empty() ? "" : kClearLine, line, bar_));
}

std::string Progress::figures(const io::StepMetrics& metrics) const {
  return fmt::format("loss {:.4f}  {} tokens/s  {}  {} left", metrics.loss,
                     with_commas(static_cast<int64_t>(metrics.tokens_per_second)),
                     with_prefix(metrics.flops_per_second, "FLOP/s"),
                     as_duration(seconds_per_step_ * static_cast<double>(options_.last_step - metrics.step)));
}

void Progress::draw_bar(const io::StepMetrics& metrics) {
  // One column is left free: a full line would wrap, and could not be redrawn.
  const int64_t columns = std::max(options_.bar_columns.value_or(0) - 1, 1);
  const std::string text = fmt::format("{}/{}  {}", metrics.step, options_.steps, figures(metrics)).substr(0, columns);
  // Sized for the longest figures, so that it holds still.
  const int64_t room = columns - std::max(std::ssize(text), 58 + 2 * std::ssize(std::to_string(options_.steps))) - 1;
  const int64_t cells = std::clamp<int64_t>(room, 0, 40);
  bar_.clear();
  for (int64_t cell = 1; cell <= cells; ++cell) bar_ += cell * options_.steps <= metrics.step * cells ? "█" : "░";
  bar_ += (cells > 0 ? " " : "") + text;
  write(kClearLine + bar_);
}

void Progress::begin(int64_t done) {
  const std::string text = fmt::format("running step {} of {}", done + 1, options_.steps);
  if (!options_.bar_columns) return say(text);
  bar_ = text;
  write(bar_);
}

void Progress::step(const io::StepMetrics& metrics) {
  const Clock::time_point now = Clock::now();
  const bool first = ++steps_seen_ == 1;
  const double seconds = first ? metrics.step_seconds : std::chrono::duration<double>(now - last_step_).count();
  seconds_per_step_ += (seconds - seconds_per_step_) / static_cast<double>(std::min(steps_seen_, kStepsAveraged));
  last_step_ = now;

  const bool last = metrics.step == options_.last_step;
  const bool bar = options_.bar_columns.has_value();
  const bool due = !bar && options_.line_every > 0 ? metrics.step % options_.line_every == 0
                                                   : now - last_shown_ >= (bar ? kBetweenRedraws : kBetweenLines);
  if (!first && !last && !due && !metrics.valid_loss) return;
  last_shown_ = now;
  const std::string heading = fmt::format("step {}/{}", metrics.step, options_.steps);
  if (bar) {
    draw_bar(metrics);
  } else {
    const std::string experts =
        metrics.experts ? fmt::format("  aux loss {:.4f}  largest load {:.2f}x  {} unused", metrics.experts->aux_loss,
                                      metrics.experts->imbalance, metrics.experts->unused)
                        : "";
    say(fmt::format("{}  {}  lr {:.3g}  grad norm {:.3g}  {}{}", heading, figures(metrics), metrics.lr,
                    metrics.grad_norm, counted(metrics.tokens, "token"), experts));
  }
  if (metrics.valid_loss) say(fmt::format("{}  validation loss {:.4f}", heading, *metrics.valid_loss));
  if (last && bar) {
    bar_.clear();
    write("\n");
  }
}

}  // namespace cinch::train
