#pragma once

#include <optional>
#include <string>
#include <vector>

#include "distributed/heartbeat.h"
#include "distributed/world.h"
#include "io/checkpoint/checkpoint.h"
#include "io/data/dataset.h"
#include "io/run/run_directory.h"
#include "parallel/plan/plan.h"
#include "train/settings.h"
#include "train/setup/device.h"
#include "train/setup/resources.h"
#include "train/setup/resume.h"
#include "train/setup/run_tokenizer.h"

namespace cinch::train {

// The status of a SharedError that says that the run's checkpoint cannot be loaded. No process exits with it.
inline constexpr int kDamaged = 3;

// What a job finds in its run's folder.
struct Origin {
  io::RunDirectory* directory = nullptr;                      // On rank 0.
  io::fs::path checkpoint;                                    // The one to try, if any.
  std::vector<std::pair<io::fs::path, std::string>> damaged;  // Newer ones, and why they failed.
};

// All that a job knows before it allocates or writes anything, checked on every rank.
struct Job {
  distributed::Heartbeat& heartbeat;
  io::RunDirectory* directory;
  std::vector<std::pair<io::fs::path, std::string>> damaged;
  std::vector<Affinity> affinities;
  Device device;
  RunSettings run;
  parallel::Plan plan;
  std::vector<int64_t> rank_bytes;  // On rank 0, as is the next.
  std::string plan_json;
  Threads threads;
  RunTokenizer tokenizer;  // On rank 0, as is the next.
  io::HfFiles hf_files;
  std::optional<io::Dataset> data;
  std::string data_checksum;
  io::DataRecord data_record;                      // Without its streams, which `data` keeps.
  std::optional<io::CheckpointReader> checkpoint;  // If the run resumes or branches.
  std::optional<Branch> branch;
  io::Position start;

  // Collective. Bad input is a SharedError, and leaves every file as it was.
  Job(const SettingsNode& given, const Origin& origin, distributed::Heartbeat& heartbeat, distributed::World& world);

  io::DataRecord data_record_at(const io::Position& position) const;
};

}  // namespace cinch::train
