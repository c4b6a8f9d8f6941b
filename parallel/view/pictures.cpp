#include <algorithm>
#include <array>
#include <cmath>

#include "core/text.h"
#include "core/transformed.h"
#include "parallel/view/view.h"

namespace cinch::parallel {
namespace {

constexpr int kColumns = 100;

bool is_drawn(const Event& event) { return event.kind == Event::Kind::Pass && event.end > event.start; }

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
  for (const Event& event : plan.simulation.events) {
    if (!is_drawn(event)) continue;
    std::string& row = rows[plan.stages[event.index].pipeline_rank];
    std::fill(row.begin() + column_at(event.start), row.begin() + column_at(event.end), letter(plan, event));
  }
  return rows;
}

std::string svg_box(double x, double y, double width, const char* style, const std::string& title) {
  return fmt::format(R"(<rect class="{}" x="{:.2f}" y="{}" width="{:.2f}" height="24"><title>{}</title></rect>)"
                     "\n",
                     style, x, y, width, title);
}

std::string svg_text(double x, double y, const std::string& text, const char* style = "") {
  return fmt::format(R"(<text class="{}" x="{:.2f}" y="{}">{}</text>)"
                     "\n",
                     style, x, y, text);
}

}  // namespace

std::string width_chart(const Plan& plan) {
  constexpr int64_t kRows = 6;
  constexpr int64_t kMostColumns = 96;
  constexpr std::array kEighths{" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  const std::vector<int64_t>& widths = plan.model.widths;
  const int64_t widest = *std::max_element(widths.begin(), widths.end());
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

std::string schedule_svg(const Plan& plan) {
  constexpr double kLeft = 70;
  constexpr double kTop = 56;
  constexpr double kRow = 30;
  const Simulation& simulation = plan.simulation;
  const double width =
      std::clamp(36.0 * plan.layout.chunks * (plan.micro_batches() + plan.layout.pipeline()), 1100.0, 30000.0);
  const double scale = width / simulation.seconds;
  const double bottom = kTop + kRow * plan.layout.pipeline();
  std::string svg =
      fmt::format(R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0:.0f}" height="{1}" viewBox="0 0 {0:.0f} {1}">)"
                  "\n",
                  kLeft + width + 50, bottom + 26);
  svg += kScheduleSvgMark;
  svg +=
      "<style>text{font:12px sans-serif;fill:#222;pointer-events:none}.mid{text-anchor:middle;font-size:10px}"
      "rect{stroke:#fff;stroke-width:.4}.F{fill:#7fb2e5}.B{fill:#f2a65a}.W{fill:#8fcf8a}.f{fill:#c3dcf4}"
      ".b{fill:#f9d6b0}.w{fill:#cdeacb}.v{fill:#b99ad6}.u{fill:#9a9a9a}</style>\n"
      R"(<rect width="100%" height="100%" fill="#fff"/>)"
      "\n";
  svg += svg_text(8, 16,
                  fmt::format("{}: a simulated step of {}, {:.1f}% idle", summary(plan.layout),
                              with_seconds(simulation.seconds), 100 * simulation.bubble));
  double x = kLeft;
  for (const auto& [style, name] : {std::pair("F", "forward"),
                                    {"B", "backward"},
                                    {"W", "weight gradients"},
                                    {"v", "vocabulary"},
                                    {"u", "update"}}) {
    svg += svg_box(x, 24, 14, style, name) + svg_text(x + 18, 40, name);
    x += 130;
  }
  if (plan.layout.chunks > 1) svg += svg_text(x, 40, "pale: every other stage of a group");
  for (int pipeline_rank = 0; pipeline_rank < plan.layout.pipeline(); ++pipeline_rank) {
    const Simulation::PipelineRank& own = simulation.pipeline_ranks[pipeline_rank];
    const double y = kTop + kRow * pipeline_rank;
    svg += svg_text(8, y + 16, fmt::format("group {}", pipeline_rank));
    svg += svg_box(kLeft + own.end * scale, y, own.reduce * scale, "u", "reduce the gradients");
    svg += svg_box(kLeft + simulation.update_start * scale, y, (own.update + own.publish) * scale, "u", "update");
  }
  for (const Event& event : simulation.events) {
    if (!is_drawn(event)) continue;
    const double y = kTop + kRow * plan.stages[event.index].pipeline_rank;
    const double length = (event.end - event.start) * scale;
    const std::string number = std::to_string(event.micro);
    svg += svg_box(kLeft + event.start * scale, y, length, std::string(1, letter(plan, event)).c_str(),
                   name_of(plan, event));
    if (length > 6.0 * static_cast<double>(number.size()) + 1) {
      svg += svg_text(kLeft + event.start * scale + length / 2, y + 16, number, "mid");
    }
  }
  const int ticks = static_cast<int>(width / 140);
  for (int tick = 0; tick <= ticks; ++tick) {
    svg += svg_text(kLeft + width * tick / ticks, bottom + 14, with_seconds(simulation.seconds * tick / ticks), "mid");
  }
  return svg + "</svg>\n";
}

}  // namespace cinch::parallel
