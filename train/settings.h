#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "core/settings.h"
#include "io/dataset.h"
#include "model/settings.h"
#include "optim/optimizer.h"
#include "optim/schedule.h"
#include "parallel/plan/layout.h"

namespace cinch::train {

// The loop's own settings. A zero count means never, or no limit.
struct LoopSettings {
  int64_t steps = 0;
  uint64_t seed = 0;
  int64_t valid_every = 0;
  int64_t valid_sequences = 0;
  int64_t stop_after = 0;
  int64_t max_skipped = 0;  // Steps in a row.
  int64_t checkpoint_every = 0;
  int64_t checkpoint_keep = 0;
  int64_t log_every = 0;  // Zero paces the lines by time.
  std::string progress;   // auto, bar or lines
  std::string device;
  int threads = 0;  // Zero for auto.
  std::filesystem::path output;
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
  parallel::Layout layout;
  LoopSettings loop;
  ResolvedSettings resolved;

  static Keys keys();
  // Without `ranks`, the layout is one replica.
  static RunSettings read(const SettingsNode& tree, std::optional<int> ranks, Purpose purpose = Purpose::Train);
};

// The run's folder alone, which must be known before a resumed run's layout can be.
std::filesystem::path output_of(const SettingsNode& tree);

}  // namespace cinch::train
