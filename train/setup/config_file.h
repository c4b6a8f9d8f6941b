#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "core/settings_tree.h"

// The settings that a command line names.
namespace cinch::train {

struct ConfigSource {
  std::string file;  // Or a preset's name, or a run's folder.
  std::vector<std::string> overrides;
};

std::filesystem::path presets_folder();

// A file or preset as it stands, and its name without a suffix.
SettingsNode load_config(const std::string& config);
std::string config_name(const std::string& config);

// A map with only these of its keys.
SettingsNode only_keys(SettingsNode map, const std::vector<std::string>& keys);

// Refuses a change of shape on top of model.scaling.stds, where model.scaling.tuned_for does not say which shape they
// suit. They go by a tensor's name, and would silently replace the new shape's own.
void check_scales(const SettingsNode& tree);

// For one run, with the overrides and an `output`.
SettingsNode load_run_config(const ConfigSource& source);

}  // namespace cinch::train
