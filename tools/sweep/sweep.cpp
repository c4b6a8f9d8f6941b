#include "tools/sweep/sweep.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "core/error.h"
#include "core/median.h"
#include "core/transformed.h"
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
// The first release stored no `data`, and nothing of step times, halving or `sweep.baseline`.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Outcome, state, step, loss, valid_loss, seconds, peak_memory_bytes,
                                                message, data, step_seconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(SweepRun, name, task, rate, seed, steps, planned_seconds, changes, data,
                                                rungs, valid_every)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Configuration, name, values, family, layers, width, mean_width, parameters,
                                   backbone_parameters, tokens, flops, kv_values_per_token, kv_bytes, runs)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SweepAxis, name, values)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Halving, rungs, keep)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Sweep, name, metric, seeds, along, baseline, device, machine, ranks,
                                                axes, settings, configurations, baseline_values, halving)

namespace {

namespace fs = std::filesystem;
using SortedJson = nlohmann::json;  // The macros above know no other.

constexpr int kFormat = 1;
// Only of a grid with halving, whose stopped runs an older cinch would take for unfinished ones.
constexpr int kHalvingFormat = 2;
constexpr const char* kFormatKey = "cinch_sweep_format";
constexpr const char* kGridName = "grid.json";
constexpr const char* kOutcomeName = "outcome.json";
constexpr std::string_view kLogMark = "cinch sweep: starting\n";
constexpr std::string_view kPauseMark = "# It pauses at a rung of the halving.\n";
constexpr std::string_view kErrorMark = "cinch: error: ";
constexpr std::string_view kWarningMark = "\nwarning: ";
constexpr int64_t kLastStepsOfAll = 20;   // The mean loss is over one step in so many.
constexpr int64_t kLastStepsToRung = 10;  // Likewise at a rung, of the steps up to there.

template <typename Value>
Value read_stored(const fs::path& file, int newest_format, const char* way_out) {
  try {
    const SortedJson json = SortedJson::parse(io::MappedFile(file).bytes());
    if (json.at(kFormatKey).get<int64_t>() > newest_format) {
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

// The losses of one run that are measured after a step.
struct LossesAt {
  int64_t step = 0;
  int64_t last_steps = 0;  // Those that the mean is over.
  double sum = 0;
  double count = 0;
  double valid_loss = -1;
  bool is_validation_cut = false;

  void add(int64_t at, const io::Json& line) {
    if (at > step || at <= step - std::max<int64_t>(1, last_steps)) return;
    if (const double loss = number_at(line, "loss", NAN); loss >= 0) {
      sum += loss;
      ++count;
    }
    if (at < step) return;
    valid_loss = number_at(line, "valid_loss", -1);
    is_validation_cut = line.contains("valid_cut");
  }
};

void add_rung_losses(const Sweep& sweep, const std::vector<LossesAt>& rungs, Outcome& outcome) {
  for (const LossesAt& at : rungs) {
    if (at.step > outcome.secured_step || (at.step == outcome.secured_step && at.is_validation_cut)) return;
    const double loss = sweep.metric == "loss" ? at.sum / at.count : at.valid_loss;
    outcome.rung_losses.push_back(loss < 0 || at.step > outcome.step ? NAN : std::isnan(loss) ? INFINITY : loss);
  }
}

// `ended` is the outcome that it has stored, if any, as its checkpoints may be gone.
Outcome from_folder(const Sweep& sweep, const SweepRun& run, const Outcome& ended = {}) {
  Outcome outcome{.state = RunState::Unfinished, .data = data_in(sweep.folder_of(run))};
  LossesAt end{run.steps, run.steps / kLastStepsOfAll};
  std::vector<LossesAt> rungs = transformed(run.rungs, [](int64_t step) {
    return LossesAt{step, step / kLastStepsToRung};
  });
  std::vector<double> times;
  io::read_metrics(sweep.folder_of(run) / "metrics.jsonl", 0, INT64_MAX, [&](int64_t step, const io::Json& line) {
    if (step < 1 || step > run.steps) return;
    outcome.step = step;
    outcome.seconds += times.emplace_back(std::fmax(0, number_at(line, "step_seconds", 0)));
    const int64_t bytes = std::llround(std::fmin(std::fmax(0, number_at(line, "peak_memory_bytes", 0)), 1e18));
    outcome.peak_memory_bytes = std::max(outcome.peak_memory_bytes, bytes);
    outcome.valid_loss = number_at(line, "valid_loss", -1);
    end.add(step, line);
    for (LossesAt& rung : rungs) rung.add(step, line);
  });
  if (!times.empty()) outcome.step_seconds = median_of(std::move(times));
  const std::vector<fs::path> saved = io::list_checkpoints(sweep.folder_of(run));
  outcome.secured_step = saved.empty() ? 0 : io::checkpoint_step(saved.back());
  const bool is_over = !end.is_validation_cut && outcome.secured_step >= run.steps;
  if (const std::optional<std::string> cause = io::read_divergence(sweep.folder_of(run))) {
    outcome.state = RunState::Diverged;
    outcome.message = *cause;
  } else if (is_over && outcome.step < run.steps) {
    outcome.state = RunState::Failed;
    outcome.message = "its metrics.jsonl lacks the last step; remove its folder to repeat it";
  } else if (is_over && (end.count == 0 || !std::isfinite(outcome.valid_loss))) {
    outcome.state = RunState::Diverged;
    outcome.message = "it ended on a loss that is not finite";
  } else if (is_over) {
    outcome.state = RunState::Done;
    outcome.loss = end.sum / end.count;
  }
  if (!std::isfinite(outcome.valid_loss)) outcome.valid_loss = -1;
  if (const Outcome& last = ended.has_ended() ? ended : outcome; last.has_ended()) {
    outcome.secured_step = last.step - (last.state == RunState::Diverged ? 1 : 0);
  }
  add_rung_losses(sweep, rungs, outcome);
  // Its result is yet to be measured.
  if (outcome.state == RunState::Unfinished && outcome.rung_losses.empty()) outcome.data.valid.clear();
  return outcome;
}

// With what is not stored, or was not by the first release.
Outcome completed(Outcome stored, const Outcome& seen) {
  if (stored.step_seconds == 0) stored.step_seconds = seen.step_seconds;
  stored.secured_step = seen.secured_step;
  stored.rung_losses = seen.rung_losses;
  return stored;
}

void check_data(const DataChecksums& expected, Outcome& outcome) {
  const char* changed = outcome.data.difference_from(expected);
  if (changed == nullptr || !outcome.has_result()) return;
  outcome.state = RunState::Failed;
  outcome.rung_losses.clear();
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
  if (const int64_t goal = run.goal(); goal < run.steps) {
    kept.set("train.stop_after", std::to_string(goal));
    const bool validates_there = run.valid_every > 0 && goal % run.valid_every == 0;
    if (metric == "valid_loss" && !validates_there) kept.set("train.valid_every", std::to_string(goal));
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
  json[kFormatKey] = sweep.halving.rungs > 0 ? kHalvingFormat : kFormat;
  try {
    io::write_atomically(sweep.folder / kGridName, json.dump() + "\n");
  } catch (const SortedJson::exception&) {
    throw InputError("the sweep's settings hold a path or a name that is not UTF-8; rename it");
  }
}

Sweep read_grid(const fs::path& folder) {
  constexpr const char* kWayOut = "remove it and any results.json to start the sweep again, or choose another output";
  auto sweep = read_stored<Sweep>(folder / kGridName, kHalvingFormat, kWayOut);
  sweep.folder = fs::absolute(folder);
  const auto is_sound = [&](const SweepRun& run) {
    return run.name.find('=') != std::string::npos && run.name.find('/') == std::string::npos && run.steps > 0 &&
           (run.rungs.empty() || std::ssize(run.rungs) == sweep.halving.rungs);
  };
  const auto has_sound_runs = [&](const Configuration& one) {
    return !one.runs.empty() && std::ranges::all_of(one.runs, is_sound);
  };
  if (sweep.configurations.empty() || !std::ranges::all_of(sweep.configurations, has_sound_runs) ||
      sweep.halving.rungs < 0 || sweep.halving.rungs > Halving::kMostRungs) {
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
  Outcome stored = io::is_present(file) ? read_stored<Outcome>(file, kFormat, "remove it") : Outcome{};
  if (stored.has_ended()) {
    if (stored.data.train.empty()) stored.data = data_in(sweep.folder_of(run));
    const bool is_whole = run.rungs.empty() && stored.step_seconds > 0;
    return checked(sweep, run, is_whole ? stored : completed(stored, from_folder(sweep, run, stored)));
  }
  // It may have been finished by hand since it failed.
  const Outcome seen = from_folder(sweep, run);
  return checked(sweep, run, stored.state == RunState::Failed && !seen.has_ended() ? completed(stored, seen) : seen);
}

void read_outcomes(const Sweep& sweep, Configuration& configuration) {
  // Where the sweep could not read the files, as for a container, the runs must agree with each other.
  DataChecksums first;
  for (SweepRun& run : configuration.runs) {
    run.outcome = read_outcome(sweep, run);
    check_data(first, run.outcome);
    if (first.train.empty() && run.outcome.has_result()) first = run.outcome.data;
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
  const std::string text =
      fmt::format("{}{}{}", kMark, run.goal() < run.steps ? kPauseMark : "", sweep.settings_of(run).yaml());
  io::write_atomically(folder / kRunSettingsName, text, io::Writers::Many);
  std::ofstream(folder / kRunLogName, std::ios::app) << kLogMark;
}

bool pauses_at_rung(const fs::path& settings_file) {
  return io::MappedFile(settings_file).bytes().find(kPauseMark) != std::string_view::npos;
}

Outcome record_outcome(const Sweep& sweep, const SweepRun& run, int64_t goal, int status) {
  Outcome outcome = from_folder(sweep, run);
  if (outcome.state == RunState::Unfinished) {
    const size_t reached = outcome.rung_losses.size();
    if (reached > 0 && run.rungs[reached - 1] >= goal) return checked(sweep, run, outcome);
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
