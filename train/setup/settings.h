#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "core/settings.h"
#include "io/data/data_settings.h"
#include "io/file/files.h"
#include "model/settings.h"
#include "optim/optimizer.h"
#include "optim/schedule.h"
#include "parallel/plan/choice.h"
#include "train/setup/length.h"
#include "train/setup/machine.h"
#include "train/tasks/settings.h"

namespace cinch::train {

// `Emulated` runs the CUDA back end on the CPU, for cinch's own tests.
enum class DeviceKind { Auto, Cpu, Cuda, Emulated };
// As the key `device` spells it.
std::string device_name(DeviceKind kind);
DeviceKind device_named(const std::string& name);
SettingsNode with_device(SettingsNode tree, DeviceKind kind);

enum class ProgressMode { Auto, Bar, Lines };

// What a job must know before it can read the rest: the run's folder decides the layout, and the device the precision.
struct EarlySettings {
  std::filesystem::path output;
  DeviceKind device = DeviceKind::Auto;
  bool deterministic = false;
  double timeout = 0;

  static EarlySettings read(const SettingsNode& tree);
};

// The loop's own settings. A zero count means never, or no limit. The device is never Auto.
struct LoopSettings : EarlySettings {
  int64_t steps = 0;
  Length length;
  BatchRamp ramp;
  uint64_t seed = 0;
  int64_t valid_every = 0;
  int64_t valid_sequences = 0;
  int64_t stop_after = 0;
  int64_t max_skipped = 0;  // Steps in a row.
  int64_t checkpoint_every = 0;
  int64_t checkpoint_keep = 0;
  int64_t checkpoint_keep_every = 0;
  double checkpoint_seconds = 0;
  bool checkpoint_background = true;
  double budget_seconds = 0;
  double grace_seconds = 0;
  std::filesystem::path resume_from;
  int64_t log_every = 0;  // Zero paces the lines by time.
  int64_t norms_every = 0;
  ProgressMode progress = ProgressMode::Auto;
  bool profile = false;
  int64_t trace_step = 0;
  int threads = 0;  // Zero for auto.

  int64_t last_step() const { return stop_after > 0 ? std::min(stop_after, steps) : steps; }
};

// Training needs data, steps and a batch. Planning needs only a model.
enum class Purpose { Train, Plan };

// Every component's settings for one job.
struct RunSettings {
  model::ModelSettings model;
  io::DataSettings data;
  optim::OptimizerSettings optimizer;
  optim::Schedule schedule;
  parallel::Batch batch;
  parallel::Request request;
  MachineSettings machine;
  model::Execution execution;
  LoopSettings loop;
  TaskSettings tasks;
  ResolvedSettings resolved;
  bool forward_only = false;  // For inference, whose plans hold no gradients and no optimizer.

  static Keys keys();
  // Without `ranks`, the layout is one replica. `device: auto` means the CPU here; a job settles it beforehand.
  static RunSettings read(const SettingsNode& tree, std::optional<int> ranks, Purpose purpose = Purpose::Train);

  parallel::Workload workload(const Site& site = {}) const;
  // Searches what the settings leave open. It refuses a plan that is over a limit on memory that they set.
  parallel::Choice choose(const Site& site = {}) const;
  // Tells `execution` whether the data and the tasks need positions.
  void settle_documents();
  // Adds the choices to `resolved`.
  void record(const parallel::Plan& plan, const Site& site = {});
};

// A run's config.yaml lists under this key what the planner chose, as "key=value; ...".
inline constexpr const char* kPlannedKey = "parallel.planned";
void mark_as_planned(const std::string& key, ResolvedSettings& resolved);
// Leaves those keys open again, so that such a file suits other ranks or batches, unless their values were edited.
SettingsNode without_planned(SettingsNode tree);

// The tree with the given overrides.
SettingsNode with(SettingsNode tree, const std::vector<std::string>& overrides);

}  // namespace cinch::train
