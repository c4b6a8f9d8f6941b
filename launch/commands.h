#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/settings_tree.h"
#include "distributed/world.h"

// What the commands do once their arguments are parsed.
namespace cinch::launch {

struct ConfigArguments {
  std::string config;  // A file, or a preset's name.
  std::vector<std::string> overrides;
};

struct PlanArguments {
  ConfigArguments config;  // Its `config` may be empty with `measure`.
  std::optional<int> ranks;
  std::string gpu;
  int gpus_per_node = 0;
  bool json = false;
  bool candidates = false;
  std::string svg, trace, measure;  // Files to write, if not empty.
};

// These run on every rank, report their own errors once per job, and return the exit status.
int plan_command(const PlanArguments& arguments);

std::filesystem::path presets_folder();

// A file or preset as it stands, and its name without a suffix.
SettingsNode load_config(const std::string& config);
std::string config_name(const std::string& config);

// Refuses a change of shape on top of model.scaling.stds, where model.scaling.tuned_for does not say which shape they
// suit. They go by a tensor's name, and would silently replace the new shape's own.
void check_scales(const SettingsNode& tree);

// For one run, with the overrides and an `output`.
SettingsNode load(const ConfigArguments& arguments);

// Runs `work` on every rank, reports its errors once per job, and returns the exit status.
int on_all_ranks(const std::function<void(distributed::World&)>& work);

// Prints the error, and returns the exit status that it calls for.
int report(const std::exception& error);

}  // namespace cinch::launch
