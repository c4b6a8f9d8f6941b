#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "core/settings.h"

// A sweep's runs, and the files in its folder.
namespace cinch::tools {

enum class RunState { Pending, Unfinished, Done, Diverged, Failed };

const char* name_of(RunState state);

// As in a checkpoint. One that is not known is empty.
struct DataChecksums {
  std::string train;
  std::string valid;

  // "data.train", "the held-out data", or null if no checksum that both know differs.
  const char* difference_from(const DataChecksums& other) const;
};

// Those of a run's newest checkpoint whose manifest can be read.
DataChecksums data_in(const std::filesystem::path& run);

// What a run's folder says of it.
struct Outcome {
  RunState state = RunState::Pending;
  int64_t step = 0;
  double loss = 0;        // Once it is done: the mean over its last steps.
  double valid_loss = 0;  // At the last step; negative without one.
  double seconds = 0;
  double step_seconds = 0;  // The median, which the slow first step of a start does not move.
  int64_t peak_memory_bytes = 0;
  std::string message;
  DataChecksums data;
  // By their kind, the first of each in its log, unless it diverged. They are not stored.
  std::map<std::string, std::string> warnings;
  // Nor are these. The last step that a kill cannot undo, and the sweep's metric at each rung up to there: NaN if it
  // was not measured, and infinite if it was not finite.
  int64_t secured_step = 0;
  std::vector<double> rung_losses;

  bool has_ended() const { return state == RunState::Done || state == RunState::Diverged; }
  bool has_result() const { return has_ended() || !rung_losses.empty(); }
};

struct SweepRun {
  std::string name;  // Of its folder.
  // What a scheduler asks for. That is its name if it has a say in the choice of the learning rate. Otherwise the runs
  // of one seed at all learning rates share a task, and only the one at the best is trained.
  std::string task;
  double rate = 0;  // The peak learning rate.
  int64_t seed = 0;
  int64_t steps = 0;
  double planned_seconds = 0;
  std::vector<ResolvedSettings::Entry> changes;  // To the sweep's settings. An empty value removes the key.
  DataChecksums data;                            // Of its files, when the sweep was last started.
  std::vector<int64_t> rungs;  // The steps after which it pauses. Under halving, the runs of the first seed have them.
  int64_t valid_every = 0;
  // The rest is not stored.
  int64_t warm_after = 0;  // The last step of its warm-up, or of its trunk. Only known if it has rungs.
  Outcome outcome;

  bool tunes() const { return task == name; }
  double planned_step_seconds() const { return planned_seconds / static_cast<double>(steps); }
  // The step after which it next pauses or ends.
  int64_t goal() const { return outcome.rung_losses.size() < rungs.size() ? rungs[outcome.rung_losses.size()] : steps; }
  bool has_paused_at(int64_t step) const { return outcome.state == RunState::Unfinished && step < goal(); }
};

using AxisValues = std::map<std::string, std::string>;

// Runs that differ only in the learning rate and the seed.
struct Configuration {
  std::string name;
  AxisValues values;
  std::string family;
  int64_t layers = 0;
  int64_t width = 0;
  double mean_width = 0;
  int64_t parameters = 0;
  int64_t backbone_parameters = 0;
  int64_t tokens = 0;
  double flops = 0;
  int64_t kv_values_per_token = 0;
  int64_t kv_bytes = 0;
  std::vector<SweepRun> runs;
};

struct SweepAxis {
  std::string name;
  std::vector<std::string> values;
};

struct Halving {
  static constexpr int64_t kMostRungs = 8;

  int64_t rungs = 0;  // Zero without halving.
  double keep = 0;    // The share of the configurations that go on at each.
};

struct Sweep {
  std::filesystem::path folder;
  std::string name;
  std::string metric;          // valid_loss or loss
  std::string seeds;           // all or best
  std::string along;           // Empty without a fit.
  std::string baseline;        // The fit's: a family.
  AxisValues baseline_values;  // Of `sweep.baseline`.
  Halving halving;
  std::string device;
  std::string machine;
  int ranks = 1;
  std::vector<SweepAxis> axes;
  std::vector<ResolvedSettings::Entry> settings;  // Those of the first run, since a list of data may be long.
  std::vector<Configuration> configurations;
  // The rest is not stored.
  std::vector<std::string> left_out;  // See runs_left_out().
  int cores = 1;                      // The most that a rank needs, under a scheduler.
  bool on_gpus = false;               // Whether any run is.

  std::filesystem::path folder_of(const SweepRun& run) const { return folder / "runs" / run.name; }
  double loss_of(const SweepRun& run) const { return metric == "loss" ? run.outcome.loss : run.outcome.valid_loss; }
  ResolvedSettings settings_of(const SweepRun& run) const;
};

inline constexpr const char* kRunSettingsName = "settings.yaml";
inline constexpr const char* kRunLogName = "train.log";

bool is_sweep_folder(const std::filesystem::path& folder);
// Refuses a folder that holds anything but a sweep.
void check_sweep_folder(const std::filesystem::path& folder);
void write_grid(const Sweep& sweep);
// Without the outcomes.
Sweep read_grid(const std::filesystem::path& folder);
// The runs in its folder that only an earlier grid had.
std::vector<std::string> runs_left_out(const Sweep& sweep);

// A run that was trained or validated on other data than the sweep's has failed.
Outcome read_outcome(const Sweep& sweep, const SweepRun& run);
void read_outcomes(const Sweep& sweep, Configuration& configuration);

// Makes the run's folder ready for `cinch train` of its settings up to its goal, with the output appended to its log.
void prepare_run(const Sweep& sweep, const SweepRun& run);
// Whether the train.stop_after in a run's settings file is the sweep's own.
bool pauses_at_rung(const std::filesystem::path& settings_file);
// Works out what became of a run that was started for `goal` and ended with this exit status, and stores that.
Outcome record_outcome(const Sweep& sweep, const SweepRun& run, int64_t goal, int status);

}  // namespace cinch::tools
