#include <fmt/core.h>

#include <algorithm>
#include <iterator>
#include <map>

#include "tools/charts/charts.h"
#include "tools/report/sections.h"

namespace cinch::tools {
namespace {

using io::Json;

Cells comparison_cells(const Json& one) {
  if (!has(one, "comparison")) return {"", "", ""};
  const Json& comparison = one.at("comparison");
  const double difference = number_in(comparison, "difference");
  const double margin = number_in(comparison, "margin");
  return {std::isnan(difference) ? "" : fmt::format("{:+.4f}", difference),
          std::isnan(margin) ? "" : fmt::format("{:.4f}", margin),
          is_baseline(one)             ? "baseline"
          : has(comparison, "verdict") ? comparison.at("verdict").get<std::string>()
                                       : ""};
}

bool has_baseline(const Json& configurations) {
  return std::any_of(configurations.begin(), configurations.end(), is_baseline);
}

std::string best_learning_rates(const Json& configurations) {
  constexpr int kAfterSeeds = 6;
  const bool compares = has_baseline(configurations);
  std::vector<Cells> rows{{"Configuration", "Parameters", "Best learning rate", "Loss", "Standard deviation", "Seeds",
                           "Time", "Planned step", "Measured step", "Peak memory", "KV cache"}};
  if (compares) rows[0].insert(rows[0].begin() + kAfterSeeds, {"Difference", "Margin", "Verdict"});
  for (const Json& one : configurations) {
    if (has(one, "stopped")) continue;
    const auto get = [&](const char* key) { return number_in(one, key); };
    const std::string edge =
        one.at("edge").is_null() ? "" : fmt::format(" (the {})", one.at("edge").get<std::string>());
    rows.push_back({one.at("name"), count_cell(get("parameters")),
                    std::isnan(get("rate")) ? "" : fmt::format("{:g}{}", get("rate"), edge), loss_cell(get("loss")),
                    std::isnan(get("loss_std")) ? "" : fmt::format("{:.2g}", get("loss_std")), count_cell(get("seeds")),
                    duration_cell(get("seconds")), duration_cell(get("planned_step_seconds")),
                    duration_cell(get("step_seconds")), bytes_cell(get("peak_memory_bytes")),
                    bytes_cell(get("kv_bytes"))});
    if (compares)
      std::ranges::move(comparison_cells(one), std::inserter(rows.back(), rows.back().begin() + kAfterSeeds));
  }
  return table(rows, "sweep");
}

std::string stopped_configurations(const Json& configurations) {
  const bool compares = has_baseline(configurations);
  std::vector<Cells> rows{{"Configuration", "Parameters", "Stopped at step", "Best learning rate there", "Loss there",
                           "Planned step", "Measured step", "KV cache"}};
  if (compares) rows[0].insert(rows[0].begin() + 5, "Baseline's loss there");
  for (const Json& one : configurations) {
    if (!has(one, "stopped")) continue;
    const Json& at = one.at("stopped");
    rows.push_back({one.at("name"), count_cell(number_in(one, "parameters")), count_cell(number_in(at, "step")),
                    has(at, "rate") ? fmt::format("{:g}", number_in(at, "rate")) : "", loss_cell(number_in(at, "loss")),
                    duration_cell(number_in(one, "planned_step_seconds")),
                    duration_cell(number_in(one, "step_seconds")), bytes_cell(number_in(one, "kv_bytes"))});
    if (compares) rows.back().insert(rows.back().begin() + 5, loss_cell(number_in(at, "baseline_loss")));
  }
  return rows.size() > 1 ? element("h3", "Stopped by halving") + table(rows, "sweep") : "";
}

// A chart for every few configurations.
void add_learning_rate_charts(const Json& results, std::vector<std::string>& svgs) {
  constexpr size_t kPerChart = 10;
  std::vector<LineChart> charts;
  for (const Json& one : results.at("configurations")) {
    if (one.at("rates").size() < 2 || has(one, "stopped")) continue;
    if (charts.empty() || charts.back().series.size() == kPerChart) {
      charts.push_back({"Loss by learning rate", "learning rate", results.at("metric"), {}, true});
    }
    std::vector<Point>& points = charts.back().series.emplace_back(Series{one.at("name")}).points;
    for (const Json& rate : one.at("rates")) points.push_back({number_in(rate, "rate"), number_in(rate, "loss")});
  }
  for (const LineChart& chart : charts) svgs.push_back(svg_of(chart));
}

// A curve for each value of the first axis whose configurations differ in depth, and not in size.
void add_depth_chart(const Json& results, std::vector<std::string>& svgs) {
  constexpr double kSameSize = 1.25;
  for (const Json& axis : results.at("axes")) {
    std::map<std::string, std::vector<const Json*>> groups;
    for (const Json& one : results.at("configurations")) {
      if (has(one, "stopped")) continue;
      groups[one.at("values").value(axis.at("name").get<std::string>(), "")].push_back(&one);
    }
    LineChart chart{"Loss by depth, at the best learning rate", "layers", results.at("metric")};
    for (const auto& [name, group] : groups) {
      std::map<double, double> losses;
      for (const Json* one : group) {
        const double ratio = number_in(*one, "parameters") / number_in(*group.front(), "parameters");
        if (std::max(ratio, 1 / ratio) < kSameSize) losses[one->at("layers")] = number_in(*one, "loss");
      }
      if (losses.size() < std::max<size_t>(2, group.size())) continue;
      std::vector<Point>& points = chart.series.emplace_back(Series{name}).points;
      for (const auto& [layers, loss] : losses) points.push_back({layers, loss});
    }
    if (!chart.series.empty()) return svgs.push_back(svg_of(chart));
  }
}

// Returns the table of the fits.
std::string add_fits(const Json& results, std::vector<std::string>& svgs) {
  LineChart chart{"Loss by compute, with power laws", "training FLOPs", results.at("metric"), {}, true, true};
  std::vector<Cells> rows{{"Family", "Exponent", "R²", "FLOPs to match the baseline's loss, over its own"}};
  for (const Json& family : results.at("fit").at("families")) {
    const int color = static_cast<int>(rows.size()) - 1;
    Series measured{.name = family.at("name"), .line = false, .color = color};
    Series law{.dashed = true, .color = color};
    const double exponent = number_in(family, "exponent");
    for (const Json& point : family.at("points")) {
      const double flops = number_in(point, "flops");
      measured.points.push_back({flops, number_in(point, "loss")});
      law.points.push_back({flops, number_in(family, "scale") * std::pow(flops, exponent)});
    }
    chart.series.insert(chart.series.end(), {measured, law});
    const Json& match = family.at("match");
    rows.push_back({measured.name, loss_cell(exponent), loss_cell(number_in(family, "r2")),
                    match.is_null() ? ""
                                    : fmt::format("{:.3g}{}", number_in(match, "flops_ratio"),
                                                  match.at("extrapolated") == true ? " (extrapolated)" : "")});
  }
  svgs.push_back(svg_of(chart));
  return table(rows);
}

}  // namespace

std::string sweep_section(const Json& results) {
  std::string html = element("h2", "Sweep " + results.at("name").get<std::string>()) +
                     best_learning_rates(results.at("configurations"));
  if (has(results, "summary")) html += element("p", join(results.at("summary").get<Cells>(), " "));
  for (const Json& warning : results.at("warnings")) html += element("aside", warning.get<std::string>());
  html += stopped_configurations(results.at("configurations"));
  std::vector<std::string> svgs;
  add_depth_chart(results, svgs);
  if (!results.at("fit").is_null()) html += add_fits(results, svgs);
  add_learning_rate_charts(results, svgs);
  return html + figures(svgs) + costs_section(results);
}

}  // namespace cinch::tools
