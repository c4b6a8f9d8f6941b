#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "core/transformed.h"
#include "tools/charts/charts.h"
#include "tools/report/sections.h"

// A sweep's losses against what its configurations cost.
namespace cinch::tools {
namespace {

struct CostAxis {
  const char* key;
  const char* name;
  const char* label;
};

constexpr const char* kPlannedStep = "planned_step_seconds";
constexpr std::array kCostAxes{CostAxis{"parameters", "parameters", "parameters"},
                               CostAxis{"flops", "FLOPs", "training FLOPs"},
                               CostAxis{kPlannedStep, "step time", "planned seconds a step"},
                               CostAxis{"kv_bytes", "KV cache", "KV-cache bytes of one sequence"}};

struct Contender {
  const io::Json* configuration = nullptr;
  double loss = 0;
  double spread = 0;
};

// The values alone, as the names of the axes would crowd the chart.
std::string short_label(const io::Json& configuration) {
  std::vector<std::string> values;
  for (const io::Json& value : configuration.at("values")) values.push_back(value.get<std::string>());
  return join(values, ", ");
}

// Nothing if the cost does not vary.
void add_cost_chart(LineChart chart, CostAxis cost, const std::vector<Contender>& contenders,
                    std::vector<std::string>& svgs) {
  const auto costs_by = [&](const char* key) {
    return transformed(contenders, [&](const Contender& one) { return number_in(*one.configuration, key); });
  };
  const auto are_known = [&](const char* key) {
    return std::ranges::all_of(costs_by(key), [](double x) { return x > 0; });
  };
  if (contenders.empty() || !are_known(cost.key)) return;
  // By the plan, as measured times always differ.
  const auto [least, most] = std::ranges::minmax(costs_by(cost.key));
  if (most <= least * (1 + 1e-9)) return;
  if (cost.key == kPlannedStep && are_known("step_seconds"))
    cost = {"step_seconds", cost.name, "measured seconds a step"};
  chart.title += cost.name;
  chart.x_label = cost.label;
  chart.log_x = most > 10 * least;
  chart.series = {{.name = "baseline", .line = false, .color = 1},
                  {.name = "not stopped", .line = false, .color = 0},
                  {.name = "stopped", .line = false, .color = 11}};
  std::vector<Point> all;
  for (const auto& [one, loss, spread] : contenders) {
    const size_t kind = is_baseline(*one) ? 0 : has(*one, "stopped") ? 2 : 1;
    all.push_back({number_in(*one, cost.key), loss, spread, short_label(*one)});
    chart.series[kind].points.push_back(all.back());
  }
  if (chart.series[2].points.empty()) chart.series[1].name.clear();
  std::erase_if(chart.series, [](const Series& series) { return series.points.empty(); });
  chart.series.push_back(
      {.name = "Pareto frontier", .points = pareto_stairs(all, Best::Lowest), .dashed = true, .color = 2});
  svgs.push_back(svg_of(chart));
}

std::string cost_charts(const std::string& loss_name, const std::string& metric, std::vector<Contender> contenders,
                        const char* caption) {
  std::erase_if(contenders, [](const Contender& one) { return !std::isfinite(one.loss); });
  // The best get the first pick of places for their names.
  std::ranges::stable_sort(contenders, {}, &Contender::loss);
  const LineChart empty{.title = loss_name + " by ", .y_label = metric, .width = 640, .plot_height = 320};
  std::vector<std::string> svgs;
  for (const CostAxis& cost : kCostAxes) add_cost_chart(empty, cost, contenders, svgs);
  return svgs.empty() ? "" : element("h3", loss_name + " against cost") + element("p", caption) + figures(svgs);
}

}  // namespace

bool is_baseline(const io::Json& configuration) {
  return has(configuration, "comparison") && configuration.at("comparison").at("baseline") == configuration.at("name");
}

std::string costs_section(const io::Json& results) {
  std::vector<Contender> at_the_end;
  std::vector<Contender> at_first_rung;
  for (const io::Json& one : results.at("configurations")) {
    at_the_end.push_back({&one, number_in(one, "loss"), number_in(one, "loss_std")});
    if (has(one, "rungs") && !one.at("rungs").empty())
      at_first_rung.push_back({&one, number_in(one.at("rungs").at(0), "loss")});
  }
  const std::string metric = results.at("metric");
  return cost_charts("Final loss", metric, at_the_end,
                     "The mean at the best learning rate. A bar reaches one standard deviation over seeds each way.") +
         cost_charts("Loss at the first rung", metric, at_first_rung,
                     "One seed, at the learning rate that was best there, before halving had stopped any. These "
                     "compare with each other, and not with final losses.");
}

}  // namespace cinch::tools
