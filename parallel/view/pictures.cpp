#include <algorithm>
#include <array>
#include <cmath>

#include "core/text.h"
#include "core/transformed.h"
#include "parallel/view/view.h"

namespace cinch::parallel {
namespace {

constexpr int kColumns = 100;

// Capitals for a pipeline rank's first stage of layers, and so on in turn.
char letter(const Plan& plan, const Event& pass) {
  const Stage& stage = plan.stages[pass.index];
  if (stage.kind != Stage::Kind::Layers) return 'v';
  return (stage.number / plan.layout.pipeline() % 2 == 0 ? "FBW" : "fbw")[pass.part];
}

// Per pipeline rank: what it does in the middle of each column.
std::vector<std::string> sample(const Plan& plan, double start, double column_seconds, int columns) {
  std::vector<std::string> rows(plan.layout.pipeline(), std::string(columns, '.'));
  const auto column_at = [&](double time) {
    return static_cast<int>(std::clamp<double>(std::round((time - start) / column_seconds), 0, columns));
  };
  for (const Event& event : plan.simulation.passes) {
    if (event.end <= event.start) continue;
    std::string& row = rows[plan.stages[event.index].pipeline_rank];
    std::fill(row.begin() + column_at(event.start), row.begin() + column_at(event.end), letter(plan, event));
  }
  return rows;
}

}  // namespace

std::string width_chart(const Plan& plan) {
  constexpr int64_t kRows = 6;
  constexpr int64_t kMostColumns = 96;
  constexpr std::array kEighths{" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  const std::vector<int64_t>& widths = plan.model.widths;
  const int64_t widest = std::ranges::max(widths);
  const int64_t halves = 2 * std::ssize(widths);
  const int64_t columns = std::min(kMostColumns, halves * std::max<int64_t>(1, 48 / halves));
  const auto position_at = [&](int64_t column) { return (2 * column + 1) * halves / (2 * columns); };

  std::string text;
  for (int64_t row = kRows - 1; row >= 0; --row) {
    std::string line = fmt::format("{:>8} ", row == kRows - 1 ? std::to_string(widest) : "");
    for (int64_t column = 0; column < columns; ++column) {
      const int64_t height = ceil_div(widths[position_at(column) / 2] * kRows * 8, widest);
      line += kEighths.at(std::clamp<int64_t>(height - 8 * row, 0, 8));
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  if (plan.layout.stages() == 1) return text;
  text += fmt::format("{:>8} ", "PP rank");
  for (int64_t column = 0, stage = 0, marked = -1; column < columns; ++column) {
    while (!plan.stages[stage].positions.contains(position_at(column))) ++stage;
    text += std::exchange(marked, stage) == stage ? "─" : std::to_string(plan.stages[stage].pipeline_rank % 10);
  }
  return text + "\n";
}

std::string schedule_chart(const Plan& plan) {
  constexpr double kColumnsPerMicroBatch = 3;
  const double end = std::ranges::max(transformed(plan.simulation.pipeline_ranks, &Simulation::PipelineRank::end));
  const double columns = kColumnsPerMicroBatch * (plan.micro_batches() + plan.layout.pipeline());
  const bool whole = columns <= kColumns;
  const double column_seconds = end / (whole ? kColumns : columns);
  const int half = kColumns / 2 - 2;
  const std::vector<std::string> first = sample(plan, 0, column_seconds, whole ? kColumns : half);
  const std::vector<std::string> last = sample(plan, end - half * column_seconds, column_seconds, half);
  std::string text = fmt::format("schedule {}; a column is {}\n",
                                 whole ? "one step" : "the start and the end of a step", with_seconds(column_seconds));
  for (int pipeline_rank = 0; pipeline_rank < plan.layout.pipeline(); ++pipeline_rank) {
    text += fmt::format("{:>8} {}{}\n", pipeline_rank, first[pipeline_rank], whole ? "" : " ~~ " + last[pipeline_rank]);
  }
  return text + fmt::format("{:>8} F forward, B backward{}{}{}, . idle\n", "",
                            plan.layout.defers_weights() ? ", W weight gradients" : "",
                            plan.layout.chunks > 1 ? ", small letters every other stage" : "",
                            plan.layout.spreads_head() ? ", v vocabulary" : "");
}

}  // namespace cinch::parallel
