#include "tools/sweep/sweep.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/yaml.h"
#include "io/checkpoint/checkpoint.h"
#include "io/file/atomic_output.h"
#include "io/file/json.h"
#include "io/run/divergence.h"
#include "io/run/metrics.h"
#include "io/run/run_directory.h"

namespace cinch::tools {

NLOHMANN_JSON_SERIALIZE_ENUM(RunState, {{RunState::Unfinished, "unfinished"},
                                        {RunState::Done, "done"},
                                        {RunState::Diverged, "diverged"},
                                        {RunState::Failed, "failed"}})
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DataChecksums, train, valid)
// The first release stored no `data`.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Outcome, state, step, loss, valid_loss, seconds, peak_memory_bytes,
                                                message, data)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(SweepRun, name, task, rate, seed, steps, planned_seconds, changes, data)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Configuration, name, values, family, layers, width, mean_width, parameters,
                                   backbone_parameters, tokens, flops, kv_values_per_token, kv_bytes, runs)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SweepAxis, name, values)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Sweep, name, metric, seeds, along, baseline, device, machine, ranks, axes, settings,
                                   configurations)

namespace {

namespace fs = std::filesystem;
using SortedJson = nlohmann::json;  // The macros above know no other.

constexpr int kFormat = 1;
constexpr const char* kFormatKey = "cinch_sweep_format";
constexpr const char* kGridName = "grid.json";
constexpr const char* kOutcomeName = "outcome.json";
constexpr std::string_view kLogMark = "cinch sweep: starting\n";
constexpr std::string_view kErrorMark = "cinch: error: ";
constexpr std::string_view kWarningMark = "\nwarning: ";
constexpr int64_t kLastStepsOfAll = 20;  // The mean loss is over one step in so many.

template <typename Value>
Value read_stored(const fs::path& file, const char* way_out) {
  try {
    const SortedJson json = SortedJson::parse(io::MappedFile(file).bytes());
    if (json.at(kFormatKey).get<int64_t>() > kFormat) {
      throw InputError("{} was written by a newer cinch; use that one", file.string());
    }
    return json.get<Value>();
  } catch (const SortedJson::exception&) {
    throw InputError("{} is damaged, or not from cinch sweep; {}", file.string(), way_out);
  }
}

double number_at(const io::Json& line, const char* key, double fallback) {
  const auto found = line.find(key);
  return found == line.end() ? fallback : found->is_number() ? found->get<double>() : NAN;
}

// Of all its starts. A run keeps its warnings only as lines of its log, so a kind is a line's letters: warnings that
// differ only in their numbers, or in details in parentheses, are of one kind.
std::map<std::string, std::string> warnings_in_log(const fs::path& file) {
  if (!io::is_present(file)) return {};
  const io::MappedFile log(file);
  std::map<std::string, std::string> warnings;
  for (size_t at = 0; (at = log.bytes().find(kWarningMark, at)) != std::string_view::npos;) {
    at += kWarningMark.size();
    const std::string line(log.bytes().substr(at, log.bytes().find('\n', at) - at));
    std::string kind = line.substr(0, line.find(" ("));
    std::erase_if(kind, [](unsigned char letter) { return std::isalpha(letter) == 0; });
    warnings.emplace(kind, line);
  }
  return warnings;
}

Outcome from_folder(const Sweep& sweep, const SweepRun& run) {
  Outcome outcome{.state = RunState::Unfinished, .data = data_in(sweep.folder_of(run))};
  const int64_t last_steps = std::max<int64_t>(1, run.steps / kLastStepsOfAll);
  double sum = 0;
  double count = 0;
  bool is_validation_cut = false;
  io::read_metrics(sweep.folder_of(run) / "metrics.jsonl", 0, INT64_MAX, [&](int64_t step, const io::Json& line) {
    if (step < 1 || step > run.steps) return;
    outcome.step = step;
    outcome.seconds += std::fmax(0, number_at(line, "step_seconds", 0));
    const int64_t bytes = std::llround(std::fmin(std::fmax(0, number_at(line, "peak_memory_bytes", 0)), 1e18));
    outcome.peak_memory_bytes = std::max(outcome.peak_memory_bytes, bytes);
    outcome.valid_loss = number_at(line, "valid_loss", -1);
    is_validation_cut = line.contains("valid_cut") && outcome.step == run.steps;
    if (const double loss = number_at(line, "loss", NAN); outcome.step > run.steps - last_steps && loss >= 0) {
      sum += loss;
      ++count;
    }
  });
  const std::vector<fs::path> saved = io::list_checkpoints(sweep.folder_of(run));
  const bool is_over =
      !is_validation_cut && !saved.empty() && saved.back().filename().string() >= io::checkpoint_name(run.steps);
  if (const std::optional<std::string> cause = io::read_divergence(sweep.folder_of(run))) {
    outcome.state = RunState::Diverged;
    outcome.message = *cause;
  } else if (is_over && outcome.step < run.steps) {
    outcome.state = RunState::Failed;
    outcome.message = "its metrics.jsonl lacks the last step; remove its folder to repeat it";
  } else if (is_over && (count == 0 || !std::isfinite(outcome.valid_loss))) {
    outcome.state = RunState::Diverged;
    outcome.message = "it ended on a loss that is not finite";
  } else if (is_over) {
    outcome.state = RunState::Done;
    outcome.loss = sum / count;
  }
  if (!std::isfinite(outcome.valid_loss)) outcome.valid_loss = -1;
  if (outcome.state == RunState::Unfinished) outcome.data.valid.clear();  // Its result is yet to be measured.
  return outcome;
}

void check_data(const DataChecksums& expected, Outcome& outcome) {
  const char* changed = outcome.data.difference_from(expected);
  if (changed == nullptr || !outcome.has_ended()) return;
  outcome.state = RunState::Failed;
  outcome.message = fmt::format("{} changed during the sweep; restore the data, and remove this run's folder", changed);
}

Outcome checked(const Sweep& sweep, const SweepRun& run, Outcome outcome) {
  if (outcome.state != RunState::Diverged) outcome.warnings = warnings_in_log(sweep.folder_of(run) / kRunLogName);
  check_data(run.data, outcome);
  if (outcome.state == RunState::Done && sweep.metric == "valid_loss" && outcome.valid_loss < 0) {
    outcome.state = RunState::Failed;
    outcome.message = "its last step has no valid_loss; remove its folder to repeat it, or set sweep.metric=loss";
  }
  return outcome;
}

// Of the latest start.
std::string error_in_log(const fs::path& file) {
  if (!io::is_present(file)) return "";
  const io::MappedFile log(file);
  const size_t start = log.bytes().rfind(kLogMark);
  const size_t mark = log.bytes().find(kErrorMark, start == std::string_view::npos ? 0 : start);
  if (mark == std::string_view::npos) return "";
  const std::string_view rest = log.bytes().substr(mark + kErrorMark.size(), 1000);
  return std::string(rest.substr(0, rest.find('\n')));
}

}  // namespace

const char* DataChecksums::difference_from(const DataChecksums& other) const {
  const auto differ = [](const std::string& a, const std::string& b) { return !a.empty() && !b.empty() && a != b; };
  return differ(train, other.train) ? "data.train" : differ(valid, other.valid) ? "the held-out data" : nullptr;
}

DataChecksums data_in(const fs::path& run) {
  for (std::vector<fs::path> saved = io::list_checkpoints(run); !saved.empty(); saved.pop_back()) {
    try {
      const io::Manifest manifest = io::read_manifest(saved.back());
      return {manifest.data_checksum, manifest.data ? manifest.data->valid_checksum : ""};
    } catch (const InputError&) {
      continue;
    }
  }
  return {};
}

const char* name_of(RunState state) {
  return std::array{"pending", "unfinished", "done", "diverged", "failed"}.at(static_cast<size_t>(state));
}

ResolvedSettings Sweep::settings_of(const SweepRun& run) const {
  ResolvedSettings all;
  for (const auto& [key, value] : settings) all.set(key, value);
  for (const auto& [key, value] : run.changes) all.set(key, value);
  ResolvedSettings kept;
  for (const auto& [key, value] : all.entries()) {
    if (!value.empty()) kept.set(key, value);
  }
  kept.set("output", quote_yaml(folder_of(run).string()));
  return kept;
}

bool is_sweep_folder(const fs::path& folder) { return io::is_present(folder / kGridName); }

void check_sweep_folder(const fs::path& folder) {
  if (is_sweep_folder(folder)) {
    read_grid(folder);
    return;
  }
  if (!io::is_present(folder)) return;
  if (!io::is_folder(folder)) throw InputError("output: {} is a file; name a folder", folder.string());
  for (const char* name : {"results.json", "config.yaml"}) {
    if (!io::is_present(folder / name)) continue;
    throw InputError("output: {} holds {}, but no sweep; choose another output", folder.string(), name);
  }
}

void write_grid(const Sweep& sweep) {
  SortedJson json = sweep;
  json[kFormatKey] = kFormat;
  try {
    io::write_atomically(sweep.folder / kGridName, json.dump() + "\n");
  } catch (const SortedJson::exception&) {
    throw InputError("the sweep's settings hold a path or a name that is not UTF-8; rename it");
  }
}

Sweep read_grid(const fs::path& folder) {
  constexpr const char* kWayOut = "remove it and any results.json to start the sweep again, or choose another output";
  auto sweep = read_stored<Sweep>(folder / kGridName, kWayOut);
  sweep.folder = fs::absolute(folder);
  const auto is_sound = [](const SweepRun& run) {
    return run.name.find('=') != std::string::npos && run.name.find('/') == std::string::npos && run.steps > 0;
  };
  for (const Configuration& configuration : sweep.configurations) {
    const std::vector<SweepRun>& runs = configuration.runs;
    if (!runs.empty() && std::ranges::all_of(runs, is_sound)) continue;
    throw InputError("{} is damaged; {}", (folder / kGridName).string(), kWayOut);
  }
  sweep.left_out = runs_left_out(sweep);
  return sweep;
}

std::vector<std::string> runs_left_out(const Sweep& sweep) {
  std::set<std::string> names;
  for (const fs::path& entry : io::list_folder(sweep.folder / "runs")) {
    if (io::is_present(entry / kRunSettingsName)) names.insert(entry.filename());
  }
  for (const Configuration& configuration : sweep.configurations) {
    for (const SweepRun& run : configuration.runs) names.erase(run.name);
  }
  return {names.begin(), names.end()};
}

Outcome read_outcome(const Sweep& sweep, const SweepRun& run) {
  const fs::path file = sweep.folder_of(run) / kOutcomeName;
  if (!io::is_folder(file.parent_path())) return {};
  Outcome stored = io::is_present(file) ? read_stored<Outcome>(file, "remove it") : Outcome{};
  if (stored.has_ended()) {
    if (stored.data.train.empty()) stored.data = data_in(sweep.folder_of(run));
    return checked(sweep, run, stored);
  }
  // It may have been finished by hand since it failed.
  const Outcome seen = from_folder(sweep, run);
  return checked(sweep, run, stored.state == RunState::Failed && !seen.has_ended() ? stored : seen);
}

void read_outcomes(const Sweep& sweep, Configuration& configuration) {
  // Where the sweep could not read the files, as for a container, the runs must agree with each other.
  DataChecksums first;
  for (SweepRun& run : configuration.runs) {
    run.outcome = read_outcome(sweep, run);
    check_data(first, run.outcome);
    if (first.train.empty() && run.outcome.has_ended()) first = run.outcome.data;
  }
}

void prepare_run(const Sweep& sweep, const SweepRun& run) {
  const fs::path folder = sweep.folder_of(run);
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) throw RunError("cannot create {}: {}", folder.string(), error.message());
  constexpr const char* kMark = "# Written by `cinch sweep` at each start.\n";
  io::check_replaceable("output:", folder / kRunSettingsName, kMark);
  fs::remove(folder / kOutcomeName, error);
  io::write_atomically(folder / kRunSettingsName, kMark + sweep.settings_of(run).yaml(), io::Writers::Many);
  std::ofstream(folder / kRunLogName, std::ios::app) << kLogMark;
}

Outcome record_outcome(const Sweep& sweep, const SweepRun& run, int status) {
  Outcome outcome = from_folder(sweep, run);
  if (outcome.state == RunState::Unfinished) {
    // A launcher may lose the status, so the log counts too.
    const std::string error = error_in_log(sweep.folder_of(run) / kRunLogName);
    if (error.empty() && status == kExitUnfinished) return outcome;
    outcome.state = RunState::Failed;
    outcome.message = error.empty() ? fmt::format("it ended unfinished with status {}", status) : error;
  }
  if (outcome.state == RunState::Diverged && outcome.data.train.empty()) outcome.data = run.data;
  // A job that only repeats the last validation saves no checkpoint to say what that read.
  if (run.outcome.state == RunState::Unfinished && run.outcome.step == run.steps) outcome.data.valid = run.data.valid;
  SortedJson json = outcome;
  json[kFormatKey] = kFormat;
  io::write_atomically(sweep.folder_of(run) / kOutcomeName,
                       json.dump(2, ' ', false, SortedJson::error_handler_t::replace) + "\n", io::Writers::Many);
  return checked(sweep, run, outcome);
}

}  // namespace cinch::tools
