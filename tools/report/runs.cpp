#include <algorithm>
#include <map>

#include "parallel/plan/saved.h"
#include "parallel/view/view.h"
#include "tools/charts/charts.h"
#include "tools/report/run.h"
#include "tools/report/sections.h"
#include "train/setup/settings.h"

namespace cinch::tools {
namespace {

using io::Json;

// One for each process of a Chrome trace.
std::string timelines(const Run& run, std::string_view trace) {
  const Keys categories{"forward", "backward", "weight_gradient", "update"};
  std::map<int, std::map<int, std::vector<Timeline::Span>>> processes;
  const Json parsed = io::parse_json(trace);
  for (const Json& event : parsed.at("traceEvents")) {
    const auto kind = std::ranges::find(categories, event.value("cat", ""));
    if (kind == categories.end()) continue;
    const double start = event.at("ts").get<double>() / 1e6;
    processes[event.at("pid")][event.at("tid")].push_back(
        {start, start + event.at("dur").get<double>() / 1e6, static_cast<int>(kind - categories.begin())});
  }
  std::string html;
  for (auto& [process, ranks] : processes) {
    Timeline timeline{fmt::format("{}: a {} step", run.name, process == 0 ? "simulated" : "measured"),
                      {"forward", "backward", "weight gradients", "update"}};
    for (auto& [rank, spans] : ranks) timeline.lanes.emplace_back(fmt::format("rank {}", rank), std::move(spans));
    html += svg_of(timeline);
  }
  return html;
}

// The run's own trace, or else its plan, simulated again.
std::string timelines(const Run& run) {
  if (io::is_present(run.folder / "trace.json")) {
    return reading(run.folder / "trace.json", [&](std::string_view text) { return timelines(run, text); });
  }
  try {
    return reading(run.folder / "plan.json", [&](std::string_view text) -> std::string {
      const Json plan = io::parse_json(text);
      if (plan.at("pipeline") == 1) return "";
      auto settings =
          train::RunSettings::read(run.settings, std::clamp(plan.at("ranks").get<int>(), 1, parallel::kMaxRanks));
      parallel::keep_saved_plan(std::string(text), settings.model, settings.request);
      return timelines(run, parallel::chrome_trace(settings.choose().plan));
    });
  } catch (const InputError& error) {
    return element("p", fmt::format("{} has no timeline: {}", run.name, error.what()));
  }
}

// Those of many runs are folded away.
std::string stages(const std::vector<Run>& runs) {
  constexpr size_t kMostOpenRuns = 2;
  std::string html;
  for (const Run& run : runs) {
    const std::string own = timelines(run);
    if (!own.empty()) html += folded(run.name, own, runs.size() <= kMostOpenRuns);
  }
  return html.empty() ? "" : element("h3", "Stages") + html;
}

}  // namespace

std::string runs_section(const std::vector<io::fs::path>& folders) {
  const std::vector<Run> runs = read_runs(folders);
  return element("h2", "Runs") + summary_table(runs) + interactive_curves(runs) + score_tables(runs) +
         settings_table(runs) + stages(runs);
}

}  // namespace cinch::tools
