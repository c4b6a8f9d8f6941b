#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/settings.h"
#include "parallel/plan/machine.h"

namespace cinch::train {

// What a job finds where it runs. It fills in what the settings leave out.
struct Site {
  std::vector<std::string> gpus;  // Each rank's, as its driver names it.
  int ranks_per_node = 0;         // Zero for a job on one node.
  std::optional<int64_t> memory;  // For a rank's tensors, if that is known to be scarce.
};

// Which description of the hardware the planner is to use.
struct MachineSettings {
  std::string name;  // Of a built-in one, or a list of those and their counts.
  std::filesystem::path file;
  std::optional<int> ranks_per_node;
  std::optional<int64_t> memory;

  static Keys keys();
  static MachineSettings read(Settings& settings, const SettingsNode& tree);

  // Opens the file, if there is one. Kinds of rank that are listed for another number of `ranks` are set aside.
  parallel::Machine describe(bool on_gpu, const Site& site, int ranks) const;
  // Adds what the site decided, so that the settings give the same plan anywhere.
  void record(const Site& site, ResolvedSettings& resolved) const;
};

// The job's size, where --gpu lists the GPUs. Refuses other `ranks`.
std::optional<int> ranks_with_gpus(const std::string& gpu, std::optional<int> ranks);

// Throws an InputError that names the file.
parallel::Machine read_machine(const std::filesystem::path& file);

}  // namespace cinch::train
