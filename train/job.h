#pragma once

#include <optional>
#include <string>
#include <vector>

#include "distributed/world.h"
#include "io/checkpoint.h"
#include "io/dataset.h"
#include "io/run_directory.h"
#include "parallel/plan/plan.h"
#include "train/device.h"
#include "train/resources.h"
#include "train/settings.h"

namespace cinch::train {

// All that a job knows before it allocates or writes anything, checked on every rank.
struct Job {
  Device device;
  RunSettings run;
  parallel::Plan plan;
  std::vector<int64_t> rank_bytes;  // On rank 0.
  Threads threads;
  std::optional<io::Dataset> data;
  std::string data_checksum;
  std::optional<io::RunDirectory> directory;       // On rank 0.
  std::optional<io::CheckpointReader> checkpoint;  // If the run resumes.

  // Collective. Bad input is a SharedError, and leaves every file as it was.
  Job(const SettingsNode& given, distributed::World& world);
};

}  // namespace cinch::train
