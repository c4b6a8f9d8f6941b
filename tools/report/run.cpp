#include "tools/report/run.h"

#include <algorithm>
#include <array>
#include <future>
#include <set>
#include <thread>

#include "core/transformed.h"
#include "io/checkpoint/checkpoint.h"
#include "io/run/metrics.h"
#include "tools/report/sections.h"
#include "train/setup/settings.h"

namespace cinch::tools {
namespace {

using io::Json;

// An empty step's zeros would only be a dip in the curves.
bool is_drawn(std::string_view key, bool is_empty_step) {
  constexpr std::array<std::string_view, 4> kOfTargets{"loss", "grad_norm", "tokens_per_second", "aux_loss"};
  if (std::ranges::count(kOfTargets, key) > 0) return !is_empty_step;
  return key == "lr" || key == "tokens" || key == "valid_loss" || key.starts_with(kSetPrefix) ||
         key.starts_with(kTaskPrefix);
}

void extend(Curve& curve, int64_t step, const Json& value) {
  curve.steps.push_back(step);
  curve.values.push_back(value.is_number() ? value.get<double>() : NAN);
}

void read_curves(Run& run) {
  double seconds = 0;
  io::read_metrics(run.folder / "metrics.jsonl", 0, INT64_MAX, [&](int64_t step, const Json& line) {
    if (step <= run.last_step) return;
    const double step_seconds = number_in(line, "step_seconds");
    run.peak_memory_bytes = number_in(line, "peak_memory_bytes");
    if (run.first_step == 0) run.first_step = step;
    run.last_step = step;
    if (step_seconds > 0) extend(run.curves["seconds"], step, seconds += step_seconds);
    const bool is_empty = line.contains("empty");
    for (const auto& [key, value] : line.get_ref<const Json::object_t&>()) {
      if (is_drawn(key, is_empty)) {
        extend(run.curves[key], step, value);
      } else if (key.starts_with("weight_norm/") || key.starts_with("grad_norm/") || key.starts_with("stream_rms/")) {
        const size_t slash = key.find('/');
        extend(run.norms[key.substr(0, slash)][key.substr(slash + 1)], step, value);
      }
    }
  });
}

Run read_run(const io::fs::path& folder, const std::string& name) {
  Run run{folder, name,
          parse_settings(std::string(io::MappedFile(folder / "config.yaml").bytes()), folder / "config.yaml")};
  reading(folder / "plan.json", [&](std::string_view text) {
    const Json plan = io::parse_json(text);
    run.parameters = plan.at("parameters");
    run.flops_per_token = number_in(plan, "flops_per_token");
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

std::string text_of(const SettingsNode& node) {
  const auto item = [](const SettingsNode& child) {
    return (child.key.empty() ? "" : child.key + ": ") + text_of(child);
  };
  return node.kind == SettingsNode::Kind::Scalar ? node.text : "[" + join(transformed(node.children, item), ", ") + "]";
}

// Whether the settings under a key are compared one by one.
bool is_section(const std::string& key) {
  return std::ranges::any_of(compared_keys(), [&](const std::string& other) { return other.starts_with(key + "."); });
}

// The checkpoint may be gone, and both runs may have been moved, so a run's recorded `output` counts too. A trunk
// begins before its branch, which rules out cycles.
std::optional<size_t> trunk_of(const Run& branch, const std::vector<Run>& runs) {
  const io::fs::path named = branch.setting("train.resume_from");
  if (named.empty()) return std::nullopt;
  const io::fs::path folder = io::run_of(named).value_or(named);
  const auto spelling = [](const io::fs::path& path) { return (path / "").lexically_normal(); };
  std::optional<size_t> moved;
  for (size_t index = 0; index < runs.size(); ++index) {
    const Run& run = runs[index];
    if (run.first_step == 0 || run.first_step >= branch.first_step) continue;
    if (io::is_reachable(folder) && io::is_same_file(folder, run.folder)) return index;
    if (!moved && spelling(run.setting("output")) == spelling(folder)) moved = index;
  }
  return moved;
}

bool has_one_width(const Run& run) { return std::set(run.widths.begin(), run.widths.end()).size() <= 1; }

bool validate_alike(const Run& one, const Run& other) {
  const auto agree = [&](const std::string& key) { return one.setting(key) == other.setting(key); };
  return agree("data.valid") && (!one.setting("data.valid").empty() || (agree("data.train") && agree("data.split")));
}

// Of the runs of constant width with its model.width, depth and data, the first of those nearest in recipe.
std::optional<size_t> twin_of(const Run& shaped, const std::vector<Run>& runs) {
  if (has_one_width(shaped)) return std::nullopt;
  std::optional<size_t> twin;
  int64_t fewest = INT64_MAX;
  for (size_t index = 0; index < runs.size(); ++index) {
    const Run& run = runs[index];
    const auto differs = [&](const std::string& key) {
      const bool is_recipe = key.starts_with("model.") || key.starts_with("data.") || key.starts_with("optimizer.") ||
                             (key.starts_with("train.") && key != "train.micro_batch" && key != "train.recompute");
      return is_recipe && run.setting(key) != shaped.setting(key);
    };
    if (!has_one_width(run) || differs("model.width") || differs("data.train") || !validate_alike(run, shaped) ||
        run.widths.size() != shaped.widths.size())
      continue;
    const int64_t count = std::ranges::count_if(compared_keys(), differs);
    if (count < fewest) twin = index;
    fewest = std::min(fewest, count);
  }
  return twin;
}

}  // namespace

double Run::latest(const std::string& key) const { return curves.contains(key) ? curves.at(key).values.back() : NAN; }

std::string Run::setting(const std::string& key) const {
  const SettingsNode* node = settings.find(key);
  if (node != nullptr && node->find("kind") != nullptr) node = node->find("kind");
  const bool is_blank = node == nullptr || node->kind == SettingsNode::Kind::Null ||
                        (node->kind == SettingsNode::Kind::Map && is_section(key));
  return is_blank ? "" : text_of(*node);
}

const std::vector<std::string>& compared_keys() {
  static const std::vector<std::string> compared = [] {
    const Keys all = train::RunSettings::keys();
    Keys keys = all;
    // `model.residual` stands for `model.residual.kind`.
    std::erase_if(keys, [&](const std::string& key) {
      return key == "output" || key == train::kPlannedKey ||
             (key.ends_with(".kind") && std::ranges::count(all, key.substr(0, key.rfind('.'))) > 0);
    });
    return keys;
  }();
  return compared;
}

std::vector<Run> read_runs(const std::vector<io::fs::path>& folders) {
  const std::vector<std::string> names = names_of(folders);
  std::vector<Run> runs;
  runs.reserve(folders.size());
  // Parsing the metrics takes most of a report's time.
  const size_t at_once = std::max(1U, std::thread::hardware_concurrency());
  std::vector<std::future<Run>> started;
  while (runs.size() < folders.size()) {
    for (size_t i = started.size(); i < std::min(folders.size(), runs.size() + at_once); ++i) {
      started.push_back(std::async(std::launch::async, read_run, folders[i], names[i]));
    }
    runs.push_back(started[runs.size()].get());
  }
  for (Run& run : runs) {
    run.trunk = trunk_of(run, runs);
    run.validates_as_trunk = run.trunk && validate_alike(run, runs[*run.trunk]);
    run.twin = twin_of(run, runs);
  }
  return runs;
}

}  // namespace cinch::tools
