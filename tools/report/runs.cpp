#include <algorithm>
#include <future>
#include <map>
#include <set>
#include <thread>

#include "core/text.h"
#include "core/transformed.h"
#include "io/run/metrics.h"
#include "parallel/plan/saved.h"
#include "parallel/view/view.h"
#include "tools/charts/charts.h"
#include "tools/report/sections.h"
#include "tools/sweep/sweep.h"
#include "train/setup/settings.h"

namespace cinch::tools {
namespace {

using io::Json;

struct Metric {
  const char* key;
  const char* title;
  bool log = false;
};

constexpr std::array kMetrics{Metric{"loss", "Training loss"},         Metric{"valid_loss", "Validation loss"},
                              Metric{"lr", "Learning rate"},           Metric{"grad_norm", "Gradient norm", true},
                              Metric{"tokens_per_second", "Tokens/s"}, Metric{"aux_loss", "Router loss"}};

struct Run {
  io::fs::path folder;
  std::string name;
  SettingsNode settings;
  double parameters = 0;
  std::vector<double> widths;
  std::map<std::string, std::vector<Point>> curves;
  Json last = Json::object();
  double seconds = 0;
};

void read_curves(Run& run) {
  io::read_metrics(run.folder / "metrics.jsonl", 0, INT64_MAX, [&](int64_t step, const Json& line) {
    run.last = line;
    run.seconds += number_in(line, "step_seconds");
    for (const Metric& metric : kMetrics) {
      if (line.contains(metric.key))
        run.curves[metric.key].push_back({static_cast<double>(step), number_in(line, metric.key)});
    }
  });
  for (const char* key : {"tokens", "peak_memory_bytes"}) run.last[key] = number_in(run.last, key);
}

Run read_run(const io::fs::path& folder, const std::string& name) {
  Run run{folder, name,
          parse_settings(std::string(io::MappedFile(folder / "config.yaml").bytes()), folder / "config.yaml")};
  reading(folder / "plan.json", [&](std::string_view text) {
    const Json plan = io::parse_json(text);
    run.parameters = plan.at("parameters");
    run.widths = plan.at("widths").get<std::vector<double>>();
  });
  read_curves(run);
  return run;
}

// Folders' own names, unless two are the same.
std::vector<std::string> names_of(const std::vector<io::fs::path>& folders) {
  const Cells names =
      transformed(folders, [](const auto& folder) { return io::fs::canonical(folder).filename().string(); });
  return std::set(names.begin(), names.end()).size() == names.size() ? names : Cells(folders.begin(), folders.end());
}

std::string summary(const std::vector<Run>& runs) {
  std::vector<Cells> rows{
      {"Run", "Parameters", "Step", "Tokens", "Loss", "Validation loss", "Time in steps", "Peak memory"}};
  for (const Run& run : runs) {
    const auto latest = [&](const char* key) { return run.curves.contains(key) ? run.curves.at(key).back().y : NAN; };
    rows.push_back({run.name, count_cell(run.parameters), count_cell(number_in(run.last, "step")),
                    count_cell(number_in(run.last, "tokens")), loss_cell(latest("loss")),
                    loss_cell(latest("valid_loss")), duration_cell(run.seconds),
                    bytes_cell(number_in(run.last, "peak_memory_bytes"))});
  }
  return table(rows);
}

std::string text_of(const SettingsNode& node) {
  const auto item = [](const SettingsNode& child) {
    return (child.key.empty() ? "" : child.key + ": ") + text_of(child);
  };
  return node.kind == SettingsNode::Kind::Scalar ? node.text : "[" + join(transformed(node.children, item), ", ") + "]";
}

// Whether the settings under a key have their own rows.
bool is_section(const Keys& keys, const std::string& key) {
  return std::ranges::any_of(keys, [&](const std::string& other) { return other.starts_with(key + "."); });
}

// The row of `model.residual` shows `model.residual.kind`.
bool is_shown_by_parent(const Keys& keys, const std::string& key) {
  return key.ends_with(".kind") && std::ranges::count(keys, key.substr(0, key.rfind('.'))) > 0;
}

std::string differences(const std::vector<Run>& runs) {
  const Keys keys = train::RunSettings::keys();
  std::vector<Cells> rows{{"Setting"}};
  for (const Run& run : runs) rows[0].push_back(run.name);
  for (const std::string& key : keys) {
    if (key == "output" || key == train::kPlannedKey || is_shown_by_parent(keys, key)) continue;
    Cells row{key};
    for (const Run& run : runs) {
      const SettingsNode* node = run.settings.find(key);
      if (node != nullptr && node->find("kind") != nullptr) node = node->find("kind");
      const bool is_blank = node == nullptr || (node->kind == SettingsNode::Kind::Map && is_section(keys, key));
      row.push_back(is_blank ? "" : text_of(*node));
    }
    if (std::count(row.begin() + 1, row.end(), row[1]) < std::ssize(runs)) rows.push_back(std::move(row));
  }
  // Equal paths may have held other tokens.
  std::array checksums{Cells{"checksum of data.train"}, Cells{"checksum of the held-out data"}};
  for (const Run& run : runs) {
    const DataChecksums data = data_in(run.folder);
    checksums[0].push_back(data.train);
    checksums[1].push_back(data.valid);
  }
  for (Cells& row : checksums) {
    std::set<std::string> known(row.begin() + 1, row.end());
    known.erase("");
    if (known.size() > 1) rows.push_back(std::move(row));
  }
  return rows.size() == 1 ? "" : element("h3", "Settings that differ") + table(rows);
}

std::vector<std::string> charts(const std::vector<Run>& runs) {
  std::vector<std::string> svgs;
  for (const Metric& metric : kMetrics) {
    LineChart chart{.title = metric.title, .x_label = "step", .log_y = metric.log};
    for (int index = 0; index < std::ssize(runs); ++index) {
      const Run& run = runs[index];
      if (run.curves.contains(metric.key))
        chart.series.push_back({.name = run.name, .points = run.curves.at(metric.key), .color = index});
    }
    if (!chart.series.empty()) svgs.push_back(svg_of(chart));
  }
  LineChart profile{"Width profile", "layer", "width"};
  for (const Run& run : runs) {
    std::vector<Point>& points = profile.series.emplace_back(Series{run.name}).points;
    for (const double width : run.widths) points.push_back({static_cast<double>(points.size()), width});
  }
  svgs.push_back(svg_of(profile));
  return svgs;
}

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

}  // namespace

std::string runs_section(const std::vector<io::fs::path>& runs) {
  const std::vector<std::string> names = names_of(runs);
  std::vector<Run> all;
  all.reserve(runs.size());
  // Parsing the metrics takes most of a report's time.
  const size_t at_once = std::max(1U, std::thread::hardware_concurrency());
  std::vector<std::future<Run>> started;
  while (all.size() < runs.size()) {
    for (size_t i = started.size(); i < std::min(runs.size(), all.size() + at_once); ++i) {
      started.push_back(std::async(std::launch::async, read_run, runs[i], names[i]));
    }
    all.push_back(started[all.size()].get());
  }
  std::string stages;
  for (const Run& run : all) stages += timelines(run);
  return element("h2", "Runs") + summary(all) + figures(charts(all)) + differences(all) +
         (stages.empty() ? "" : element("h3", "Stages") + stages);
}

}  // namespace cinch::tools
