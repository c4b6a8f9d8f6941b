#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <set>

#include "core/clock.h"
#include "core/error.h"
#include "core/text.h"
#include "device/cpu/machine.h"
#include "io/checkpoint/checkpoint.h"
#include "io/data/dataset.h"
#include "io/file/checksum.h"
#include "io/run/run_directory.h"
#include "launch/job.h"
#include "tools/shape/costs.h"
#include "tools/sweep/baseline.h"
#include "tools/sweep/command.h"
#include "tools/sweep/halving.h"
#include "tools/sweep/sweep_file.h"
#include "train/setup/device.h"
#include "train/setup/initial_weights.h"
#include "train/setup/resume.h"
#include "train/setup/run_data.h"
#include "train/setup/run_tokenizer.h"
#include "train/setup/settings.h"
#include "train/setup/tokenizer_fit.h"

namespace cinch::tools {
namespace {

namespace fs = std::filesystem;
using train::RunSettings;

// Where and how a run is carried out. These may differ between the runs in a table, and all other keys may not.
bool is_placement(const std::string& key, const RunSettings& run) {
  static const Keys prefixes{"parallel.",
                             "monitor.",
                             "checkpoint.",
                             "log.",
                             "device",
                             "threads",
                             "train.recompute",
                             "train.valid_every",
                             "train.max_skipped",
                             "train.stop_after_minutes"};
  return (key == "train.micro_batch" && !run.model.balance_over_micro_batch) ||
         std::ranges::any_of(prefixes, [&](const std::string& prefix) { return key.starts_with(prefix); });
}

// With absolute paths. What the run's own job settles stays open.
ResolvedSettings to_store(const SettingsNode& tree, const RunSettings& run) {
  ResolvedSettings stored;
  for (const auto& [key, value] : run.resolved.entries()) {
    const SettingsNode* given = tree.find(key);
    if (key == "train.precision") {
      stored.set(key, given != nullptr ? given->text : "auto");
    } else if (key != "output" && (given != nullptr || !is_placement(key, run))) {
      stored.set(key, value);
    }
  }
  return stored;
}

// Those of `now` that differ, with an empty value for a key that it lacks.
std::vector<ResolvedSettings::Entry> changes(const ResolvedSettings& before, const ResolvedSettings& now) {
  std::vector<ResolvedSettings::Entry> found;
  for (const auto& [key, value] : before.entries()) {
    if (!now.find(key)) found.emplace_back(key, "");
  }
  for (const auto& [key, value] : now.entries()) {
    if (before.find(key) != value) found.emplace_back(key, value);
  }
  return found;
}

template <typename Test>
uint64_t digest(const ResolvedSettings& settings, const Test& counts) {
  std::string text;
  for (const auto& [key, value] : settings.entries()) text += counts(key) ? key + ": " + value + "\n" : "";
  return io::checksum(std::as_bytes(std::span(text)));
}

void check_same_start(const fs::path& folder, RunSettings run) {
  if (run.model.init_from.empty()) return;
  const std::vector<fs::path> saved = io::list_checkpoints(folder);
  std::optional<io::CheckpointReader> checkpoint;
  try {
    if (!saved.empty()) checkpoint.emplace(saved.back());
  } catch (const InputError&) {
    return;  // The run passes over a damaged one, and checks the one before.
  }
  if (checkpoint) train::settle_initial_weights(run, &*checkpoint);
}

// A result must not appear under settings that did not give it.
void check_unchanged(const fs::path& folder, const ResolvedSettings& now, const RunSettings& run) {
  const fs::path file = folder / kRunSettingsName;
  if (!io::is_present(file)) return;
  check_same_start(folder, run);
  const SettingsNode tree = train::with(train::load_config(file), {"parallel=null", "train.recompute=null"});
  const RunSettings saved = RunSettings::read(tree, std::nullopt);
  const ResolvedSettings before = to_store(tree, saved);
  std::string lines;
  for (const auto& [key, value] : changes(before, now)) {
    if (is_placement(key, run) || train::is_free_balance(key, saved, run)) continue;
    if (key == "train.stop_after" && pauses_at_rung(file)) continue;
    lines += fmt::format("\n  {}: was {}, now {}", key, printable(before.find(key).value_or("not set")),
                         value.empty() ? "not set" : printable(value));
  }
  if (lines.empty()) return;
  throw InputError(
      "{} was trained with other settings:{}\nRestore them, remove that folder, or choose another `output`.",
      folder.string(), lines);
}

// As the run's own job will find it.
void settle_steps(RunSettings& run) {
  if (!run.loop.length.is_open) return;
  std::optional<io::CheckpointReader> trunk;
  if (!run.loop.resume_from.empty()) trunk.emplace(io::find_checkpoint(run.loop.resume_from));
  io::RunPosition position = trunk ? trunk->manifest().position : io::RunPosition{};
  if (trunk) train::start_schedule_at(position.step, run);
  if (run.loop.length.epochs == 0) return train::settle_length(position, 0, run);
  run.data.eos = train::end_of_document(run.data, train::open_tokenizer(run, false).tokenizer);
  const io::Dataset data(run.data, run.model.vocab, run.loop.seed, run.loop.valid_sequences);
  if (trunk && !train::trunk_of(run, data, data.scan(), *trunk).has_same_data) position.sequences = 0;
  train::settle_length(position, data.epoch_sequences(), run);
}

int64_t warm_after(RunSettings run) {
  const fs::path& trunk = run.loop.resume_from;
  const int64_t first = trunk.empty() ? 0 : io::read_manifest(io::find_checkpoint(trunk)).position.step;
  if (!trunk.empty()) train::start_schedule_at(first, run);
  return std::max(first, run.schedule.start + run.schedule.warmup);
}

void check_same_data(const Sweep& sweep, const SweepRun& run) {
  const char* changed = run.outcome.data.difference_from(run.data);
  if (changed == nullptr) return;
  throw InputError(
      "{} has changed since {} was trained; restore the data, remove that folder, or choose another `output`", changed,
      sweep.folder_of(run).string());
}

DataChecksums open_inputs(RunSettings run) {
  if (!run.loop.resume_from.empty()) io::find_checkpoint(run.loop.resume_from);
  if (!run.model.init_from.empty() && !io::is_present(run.model.init_from)) {
    throw InputError("model.init_from: there is no file {}", run.model.init_from.string());
  }
  const io::Tokenizer tokenizer = train::open_tokenizer(run, false).tokenizer;
  run.data.eos = train::end_of_document(run.data, tokenizer);
  const io::Dataset data(run.data, run.model.vocab, run.loop.seed, run.loop.valid_sequences);
  DataChecksums checksums{data.scan(), data.scan_valid()};
  train::check_tokenizer_fits(data, run.data, tokenizer);
  return checksums;
}

bool validates_last_step(const RunSettings& run) {
  const train::LoopSettings& loop = run.loop;
  const bool is_due =
      loop.last_step() == loop.steps || (loop.valid_every > 0 && loop.last_step() % loop.valid_every == 0);
  return is_due && (!run.data.valid.empty() || run.data.split > 0);
}

int cores_per_rank(int64_t ranks) {
  int cores = device::cpu::count_cores(device::cpu::allowed_cpus());
  if (const auto quota = device::cpu::cpu_quota()) cores = std::min(cores, *quota);
  return static_cast<int>(std::max<int64_t>(1, cores / ranks));
}

class Checker {
 public:
  explicit Checker(const SweepRequest& request)
      : request_(request), job_(request.job), file_(SweepFile::read(job_.config, request.axes)) {
    sweep_ = {.folder = file_.output,
              .name = file_.name,
              .metric = file_.metric == "loss" ? "loss" : "valid_loss",
              .seeds = file_.seeds,
              .along = file_.along,
              .baseline_values = file_.baseline,
              .halving = file_.halving,
              .ranks = request.is_local() ? request.ranks : static_cast<int>(job_.ranks())};
    for (const SweepFile::Axis& axis : file_.axes) {
      if (axis.name != kLearningRateAxis && axis.name != kSeedAxis) sweep_.axes.push_back({axis.name});
    }
  }

  Sweep run() {
    const std::vector<SweepFile::Point> points = file_.points();
    check_sweep_folder(sweep_.folder);
    Clock::time_point shown = Clock::now();
    for (size_t i = 0; i < points.size(); ++i) {
      try {
        add(points[i]);
      } catch (const InputError& error) {
        throw InputError("in the run {}: {}", file_.name_of(points[i].values), error.what());
      }
      if (Clock::now() - shown < std::chrono::seconds(5)) continue;
      std::fprintf(stderr, "checked %zu of %zu runs\n", i + 1, points.size());
      shown = Clock::now();
    }
    choose_baselines();
    place_rungs(sweep_);
    for (Configuration& configuration : sweep_.configurations) {
      // With one learning rate there is nothing to wait for.
      std::vector<SweepRun>& runs = configuration.runs;
      if (std::ranges::all_of(runs, [&](const auto& run) { return run.rate == runs.front().rate; })) {
        for (SweepRun& run : runs) run.task = run.name;
      }
      read_outcomes(sweep_, configuration);
      for (const SweepRun& run : runs) check_same_data(sweep_, run);
    }
    sweep_.left_out = runs_left_out(sweep_);
    for (const auto& [kind, text] : warnings_) std::fprintf(stderr, "warning: %s\n", text.c_str());
    return std::move(sweep_);
  }

 private:
  enum class Warning { Memory, SameSettings };
  struct Simulation {
    double step_seconds = 0;
    int64_t flops_per_token = 0;
  };

  // Settles the device and the threads.
  SettingsNode placed(SettingsNode tree) {
    if (!request_.gpu.empty()) apply_overrides(tree, Keys{"device=cuda", "parallel.machine=" + request_.gpu});
    const auto threads =
        Settings(io::DataSettings::without_lists(tree), RunSettings::keys()).integer_or("auto", "threads", {});
    Keys words;
    if (!request_.is_local()) {
      const int cores = launch::cores_of(job_, static_cast<int>(threads.value_or(0)));
      sweep_.cores = std::max(sweep_.cores, cores);
      words.push_back("device=" + train::device_name(launch::device_of(job_, tree)));
      if (!threads) words.push_back(fmt::format("threads={}", cores));
      const SettingsNode* grace = tree.find("monitor.grace");
      if (grace == nullptr || grace->origin != "command line")
        words.push_back(fmt::format("monitor.grace={}", job_.warning));
      return train::with(std::move(tree), words);
    }
    if (train::EarlySettings::read(tree).device == train::DeviceKind::Auto) {
      if (own_device_.empty()) own_device_ = train::device_name(train::likely_device());
      words.push_back("device=" + own_device_);
    }
    if (!threads && request_.jobs > 1 && std::getenv("OMP_NUM_THREADS") == nullptr) {
      words.push_back(fmt::format("threads={}", cores_per_rank(int64_t{request_.jobs} * sweep_.ranks)));
    }
    return train::with(std::move(tree), words);
  }

  const Simulation& simulation(const RunSettings& run, const std::string& name) {
    const uint64_t key =
        digest(run.resolved, [](const std::string& one) { return one != kLearningRateAxis && one != kSeedAxis; });
    if (const auto found = simulations_.find(key); found != simulations_.end()) return found->second;
    train::ranks_with_gpus(request_.gpu, run.request.ranks());
    const parallel::Choice choice = run.choose({.ranks_per_node = job_.nodes > 1 ? job_.tasks_per_node() : 0});
    if (!choice.candidates.front().fits) {
      warnings_.emplace(
          Warning::Memory,
          fmt::format("{} needs {} on a rank, more than {} has; give each run more ranks", name,
                      as_bytes(static_cast<int64_t>(choice.candidates.front().bytes)), choice.plan.machine.name));
    }
    if (simulations_.empty()) {
      sweep_.device = train::device_name(run.loop.device);
      sweep_.machine = choice.plan.machine.name;
    }
    return simulations_[key] = {choice.plan.simulation.seconds, choice.plan.flops_per_token};
  }

  std::string name_or_all(const AxisValues& values) const { return values.empty() ? "all" : file_.name_of(values); }

  void add_configuration(AxisValues values, const RunSettings& run) {
    const model::ModelSettings& model = run.model;
    const std::string name = name_or_all(values);
    const ParameterCount count = count_parameters(model);
    const int64_t all_widths = std::accumulate(model.widths.begin(), model.widths.end(), int64_t{0});
    const int64_t kv_values =
        2 * std::inner_product(model.kv_heads.begin(), model.kv_heads.end(), model.head_sizes.begin(), int64_t{0});
    const int64_t tokens = run.loop.ramp.sequences_in(run.loop.last_step()) * run.batch.sequence;
    for (SweepAxis& axis : sweep_.axes) {
      const auto found = values.find(axis.name);
      if (found == values.end() || std::ranges::count(axis.values, found->second) > 0) continue;
      axis.values.push_back(found->second);
    }
    AxisValues family = values;
    family.erase(sweep_.along);
    sweep_.configurations.push_back(
        {.name = name,
         .values = std::move(values),
         .family = name_or_all(family),
         .layers = model.layers(),
         .width = model.width,
         .mean_width = static_cast<double>(all_widths) / static_cast<double>(model.layers()),
         .parameters = count.total,
         .backbone_parameters = count.backbone,
         .tokens = tokens,
         .flops = static_cast<double>(tokens) * static_cast<double>(simulation(run, name).flops_per_token),
         .kv_values_per_token = kv_values,
         .kv_bytes = kv_cache_bytes(run)});
  }

  void check_inputs(const RunSettings& run, const ResolvedSettings& stored, SweepRun& entry) {
    if (!validates_last_step(run) && sweep_.metric == "valid_loss") {
      if (file_.metric != "auto") {
        throw InputError(
            "sweep.metric is valid_loss, but its last step does not validate; give data.valid or data.split");
      }
      sweep_.metric = "loss";
    }
    const fs::path folder = sweep_.folder_of(entry);
    if (!io::list_checkpoints(folder).empty() || read_outcome(sweep_, entry).has_ended())
      check_unchanged(folder, stored, run);
    const auto is_input = [](const std::string& key) {
      return key.starts_with("data.") || key == "model.vocab" || key.ends_with("_from");
    };
    // A container may have paths of its own.
    if (!job_.container.empty()) return;
    const uint64_t key = digest(stored, is_input);
    if (!inputs_.contains(key)) inputs_[key] = open_inputs(run);
    if (!run.model.init_from.empty() && run.loop.resume_from.empty()) {
      train::check_weights_fit(io::SafetensorsReader(run.model.init_from), run.model);
    }
    entry.data = inputs_[key];
  }

  void add(const SweepFile::Point& point) {
    SettingsNode tree = placed(file_.settings_at(point));
    train::check_scales(tree);
    const bool lacks_data = request_.dry_run && tree.find("data.train") == nullptr;
    if (lacks_data) apply_overrides(tree, Keys{"data.train=unnamed", "data.valid_documents=null"});
    RunSettings run = RunSettings::read(tree, sweep_.ranks);
    if (!request_.is_local()) launch::check_grace(job_, tree, run.loop.grace_seconds);
    const ResolvedSettings stored = to_store(tree, run);
    if (!lacks_data || run.loop.length.epochs == 0) settle_steps(run);
    sweep_.on_gpus = sweep_.on_gpus || run.loop.device == train::DeviceKind::Cuda;
    if (sweep_.configurations.empty()) sweep_.settings = (first_ = stored).entries();

    AxisValues values = point.values;
    values.erase(kLearningRateAxis);
    values.erase(kSeedAxis);
    const std::string start = values.empty() ? "" : file_.name_of(values) + ",";
    if (sweep_.configurations.empty() || sweep_.configurations.back().values != values) add_configuration(values, run);
    // Always with both, so that an axis of either can be added later.
    const std::string name = fmt::format("{}lr={},seed={}", start, run.schedule.peak, run.loop.seed);
    const bool tunes = sweep_.seeds == "all" || point.has_first_seed;
    SweepRun& entry = sweep_.configurations.back().runs.emplace_back(
        SweepRun{.name = name,
                 .task = tunes ? name : fmt::format("{}lr=best,seed={}", start, run.loop.seed),
                 .rate = run.schedule.peak,
                 .seed = static_cast<int64_t>(run.loop.seed),
                 .steps = run.loop.last_step(),
                 .planned_seconds = simulation(run, name).step_seconds * static_cast<double>(run.loop.last_step()),
                 .changes = changes(first_, stored),
                 .valid_every = run.loop.valid_every});
    if (sweep_.halving.rungs > 0 && point.has_first_seed) {
      entry.rungs.resize(sweep_.halving.rungs);
      entry.warm_after = warm_after(run);
    }
    if (!names_.insert(name).second)
      throw InputError("another run has the folder {} too; remove one of the values", name);
    const auto [twin, is_new] = recipes_.emplace(digest(stored, [](const std::string& /*key*/) { return true; }), name);
    if (!is_new)
      warnings_.emplace(Warning::SameSettings, fmt::format("{} and {} have the same settings", twin->second, name));
    if (!lacks_data) check_inputs(run, stored, entry);
  }

  const Configuration& first_with(const AxisValues& values, const char* key) const {
    const std::vector<const Configuration*> found = configurations_with(sweep_, values);
    if (!found.empty()) return *found.front();
    throw InputError("{}: no run has {}; name values that the axes have, or set it to null", key,
                     file_.name_of(values));
  }

  void choose_baselines() {
    const Configuration& first = first_with(file_.baseline, "sweep.baseline");
    if (sweep_.along.empty()) return;
    sweep_.baseline =
        (file_.fit_baseline.empty() ? first : first_with(file_.fit_baseline, "sweep.fit.baseline")).family;
  }

  const SweepRequest& request_;
  const launch::JobRequest& job_;
  SweepFile file_;
  Sweep sweep_;
  ResolvedSettings first_;
  std::string own_device_;
  std::map<uint64_t, Simulation> simulations_;
  std::map<uint64_t, DataChecksums> inputs_;
  std::set<std::string> names_;
  std::map<uint64_t, std::string> recipes_;
  std::map<Warning, std::string> warnings_;  // The first of each kind.
};

}  // namespace

Sweep check_sweep(const SweepRequest& request) { return Checker(request).run(); }

}  // namespace cinch::tools
