#include "train/log/training_log.h"

#include <algorithm>

#include "core/text.h"
#include "distributed/launcher.h"

namespace cinch::train {
namespace {

constexpr int64_t kStepsAveraged = 200;

std::optional<int> bar_columns(ProgressMode mode, std::FILE* file) {
  if (mode == ProgressMode::Lines) return std::nullopt;
  const std::optional<int> columns = file == stderr ? distributed::terminal_columns() : std::nullopt;
  return mode == ProgressMode::Bar ? columns.value_or(80) : columns;
}

}  // namespace

TrainingLog::TrainingLog(const LoopSettings& settings, std::FILE* file)
    : settings_(settings), bar_columns_(bar_columns(settings.progress, file)), line_(file, bar_columns_.has_value()) {}

std::string TrainingLog::figures(const io::StepMetrics& metrics) const {
  std::string throughput = with_prefix(metrics.flops_per_second, "FLOP/s");
  // A bar leaves room for only one of the two.
  if (metrics.mfu) throughput = fmt::format("{}{:.1f}% MFU", bar_columns_ ? "" : throughput + "  ", 100 * *metrics.mfu);
  return fmt::format("loss {:.4f}  {} tokens/s  {}  {} left", metrics.loss,
                     with_commas(static_cast<int64_t>(metrics.tokens_per_second)), throughput,
                     as_duration(seconds_per_step_ * static_cast<double>(settings_.last_step() - metrics.step)));
}

std::string TrainingLog::as_bar(const io::StepMetrics& metrics) const {
  // One column is left free: a full line would wrap, and could not be redrawn.
  const int64_t columns = std::max(bar_columns_.value_or(0) - 1, 1);
  const std::string text = fmt::format("{}/{}  {}", metrics.step, settings_.steps, figures(metrics)).substr(0, columns);
  // Sized for the longest figures, so that it holds still.
  const int64_t room = columns - std::max(std::ssize(text), 58 + 2 * std::ssize(std::to_string(settings_.steps))) - 1;
  const int64_t cells = std::clamp<int64_t>(room, 0, 40);
  std::string bar;
  for (int64_t cell = 1; cell <= cells; ++cell) bar += cell * settings_.steps <= metrics.step * cells ? "█" : "░";
  return bar + (cells > 0 ? " " : "") + text;
}

std::string TrainingLog::as_line(const io::StepMetrics& metrics) const {
  const std::string experts =
      metrics.experts ? fmt::format("  aux loss {:.4f}  largest load {:.2f}x  {} unused", metrics.experts->aux_loss,
                                    metrics.experts->imbalance, metrics.experts->unused)
                      : "";
  return fmt::format("step {}/{}  {}  lr {:.3g}  grad norm {:.3g}  {}{}", metrics.step, settings_.steps,
                     figures(metrics), metrics.lr, metrics.grad_norm, counted(metrics.tokens, "token"), experts);
}

void TrainingLog::begin(int64_t done) { line_.show(fmt::format("running step {} of {}", done + 1, settings_.steps)); }

void TrainingLog::validation(const io::StepMetrics& metrics) const {
  if (metrics.valid_loss)
    say(fmt::format("step {}/{}  validation loss {:.4f}", metrics.step, settings_.steps, *metrics.valid_loss));
  std::string scores;
  for (const auto& [name, score] : metrics.tasks) scores += fmt::format("  {} {:.4f}", name, score);
  if (!scores.empty()) say(fmt::format("step {}/{}{}", metrics.step, settings_.steps, scores));
}

void TrainingLog::step(const io::StepMetrics& metrics) {
  const bool first = ++steps_seen_ == 1;
  const double seconds = first ? metrics.step_seconds : seconds_since(last_step_);
  seconds_per_step_ += (seconds - seconds_per_step_) / static_cast<double>(std::min(steps_seen_, kStepsAveraged));
  last_step_ = Clock::now();

  const bool last = metrics.step == settings_.last_step();
  const bool due = !bar_columns_ && settings_.log_every > 0 ? metrics.step % settings_.log_every == 0 : line_.is_due();
  if (first || last || due || metrics.valid_loss) line_.show(bar_columns_ ? as_bar(metrics) : as_line(metrics));
  validation(metrics);
  if (last) line_.keep();
}

}  // namespace cinch::train
