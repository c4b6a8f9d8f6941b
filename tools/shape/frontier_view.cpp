#include <algorithm>
#include <array>

#include "core/box.h"
#include "core/table.h"
#include "core/text.h"
#include "core/transformed.h"
#include "core/yaml.h"
#include "io/file/json.h"
#include "tools/charts/charts.h"
#include "tools/shape/frontier.h"

namespace cinch::tools {
namespace {

// A bar for each layer, or for a sample of a deep model's.
std::string sparkline(const std::vector<int64_t>& widths, int64_t widest) {
  constexpr int64_t kMostBars = 16;
  constexpr std::array kBars{"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  const int64_t bars = std::min(kMostBars, std::ssize(widths));
  std::string line;
  for (int64_t bar = 0; bar < bars; ++bar) {
    const int64_t layer = bar * (std::ssize(widths) - 1) / std::max<int64_t>(1, bars - 1);
    line += kBars.at(ceil_div(widths[layer] * std::ssize(kBars), widest) - 1);
  }
  return line;
}

template <typename Cost>
LineChart parameters_by(const Frontier& frontier, const std::string& name, Cost SizedProfile::*cost) {
  LineChart chart{
      .title = "Parameters by " + name, .x_label = name, .y_label = "parameters", .width = 640, .plot_height = 320};
  chart.series = {{.name = "on the frontier of all costs", .line = false, .color = 0},
                  {.name = "dominated", .line = false, .color = 11}};
  std::vector<Point> all;
  for (const SizedProfile& one : frontier.profiles) {
    all.push_back({static_cast<double>(one.*cost), static_cast<double>(one.parameters), 0, one.name});
    chart.series[one.is_efficient ? 0 : 1].points.push_back(all.back());
  }
  if (chart.series[1].points.empty()) chart.series.pop_back();
  chart.series.push_back(
      {.name = "the most within this cost", .points = pareto_stairs(all, Best::Highest), .dashed = true, .color = 2});
  return chart;
}

LineChart widths_by_layer(const Frontier& frontier) {
  LineChart chart{.title = "Width by layer", .x_label = "layer", .y_label = "width", .width = 640, .plot_height = 320};
  for (const SizedProfile& one : frontier.profiles) {
    std::vector<Point>& points = chart.series.emplace_back(Series{one.name}).points;
    for (const int64_t width : one.widths)
      points.push_back({static_cast<double>(points.size() + 1), static_cast<double>(width)});
  }
  return chart;
}

}  // namespace

std::string frontier_text(const Frontier& frontier) {
  int64_t widest = 0;
  for (const SizedProfile& one : frontier.profiles) widest = std::max(widest, std::ranges::max(one.widths));
  std::vector<Keys> rows{
      {"profile", "by layer", "layers", "width", "range", "parameters", "FLOPs a token", "step", "KV cache", "budget"}};
  if (frontier.ranks > 1) rows[0].emplace_back("layout");
  for (const SizedProfile& one : frontier.profiles) {
    const auto [least, most] = std::ranges::minmax(one.widths);
    rows.push_back({one.name + (one.is_efficient ? " *" : ""), sparkline(one.widths, widest),
                    std::to_string(one.widths.size()), std::to_string(one.width),
                    least == most ? "" : fmt::format("{}-{}", least, most), with_commas(one.parameters),
                    with_prefix(static_cast<double>(one.flops_per_token), "FLOP"),
                    one.fits ? with_seconds(one.step_seconds) : "no room", as_bytes(one.kv_bytes),
                    fmt::format("{:.0f}%", 100 * one.budget_share)});
    if (frontier.ranks > 1) rows.back().push_back(one.layout);
  }
  return as_table(rows, {2, 10}) + fmt::format(
                                       "\n* on the frontier: no other has as many parameters at no more of any cost\n"
                                       "Steps are simulated in {} for {} of {} {}{}.\n",
                                       frontier.precision, counted(frontier.ranks, "rank"),
                                       frontier.is_measured ? "the measured" : "the built-in",
                                       printable(frontier.machine),
                                       frontier.is_measured ? "" : "; `cinch plan --measure` times a machine");
}

std::string frontier_json(const Frontier& frontier) {
  const auto json_of = [](const SizedProfile& one) {
    return io::Json{{"name", one.name},
                    {"layers", one.widths.size()},
                    {"width", one.width},
                    {"widths", one.widths},
                    {"parameters", one.parameters},
                    {"flops_per_token", one.flops_per_token},
                    {"step_seconds", one.step_seconds},
                    {"kv_bytes", one.kv_bytes},
                    {"budget_share", one.budget_share},
                    {"fits", one.fits},
                    {"layout", one.layout},
                    {"frontier", one.is_efficient},
                    {"overrides", one.overrides}};
  };
  const io::Json all{{"machine", frontier.machine},
                     {"ranks", frontier.ranks},
                     {"profiles", transformed(frontier.profiles, json_of)},
                     {"warnings", frontier.warnings}};
  return all.dump(2, ' ', false, io::Json::error_handler_t::replace) + "\n";
}

std::string frontier_svg(const Frontier& frontier) {
  std::string svg =
      sheet_of("The profiles within the budget",
               {widths_by_layer(frontier), parameters_by(frontier, "seconds a step", &SizedProfile::step_seconds),
                parameters_by(frontier, "training FLOPs a token", &SizedProfile::flops_per_token),
                parameters_by(frontier, "KV-cache bytes", &SizedProfile::kv_bytes)});
  return svg.insert(svg.find('>') + 1, kFrontierSvgMark);
}

std::string frontier_sweep(const Frontier& frontier) {
  std::string yaml = kFrontierSweepMark + frontier.settings.yaml() + "sweep:\n  axes:\n    profile:\n";
  for (const SizedProfile& one : frontier.profiles) {
    const Keys settings =
        transformed(one.overrides, [](std::string word) { return word.replace(word.find('='), 1, ": "); });
    yaml += fmt::format("      {}: {{{}}}\n", one.name, join(settings, ", "));
  }
  const std::array factors{0.5, 1.0, 2.0};
  const Keys rates = transformed(factors, [&](double factor) { return number_yaml(factor * frontier.schedule.peak); });
  yaml += fmt::format("    optimizer.lr: [{}]\n    train.seed: [{}, {}, {}]\n", join(rates, ", "), frontier.seed,
                      frontier.seed + 1, frontier.seed + 2);
  if (frontier.schedule.kind == optim::Schedule::Kind::Power) {
    yaml += "  # optimizer.lr only caps this schedule, so its factor moves along.\n  overrides:\n";
    for (size_t i = 0; i < rates.size(); ++i) {
      yaml += fmt::format("    - {{when: {{optimizer.lr: {}}}, set: {{optimizer.schedule.a: {}}}}}\n", rates[i],
                          number_yaml(factors.at(i) * frontier.schedule.a));
    }
  }
  return yaml + fmt::format("  seeds: best\n  halving: {{rungs: 3, keep: 0.5}}\n  baseline: {{profile: {}}}\n",
                            frontier.profiles.front().name);
}

}  // namespace cinch::tools
