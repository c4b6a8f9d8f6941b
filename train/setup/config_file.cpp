#include "train/setup/config_file.h"

#include <algorithm>

#include "core/error.h"
#include "core/yaml.h"
#include "io/run/run_directory.h"
#include "train/setup/settings.h"

namespace cinch::train {

namespace fs = std::filesystem;

SettingsNode only_keys(SettingsNode map, const std::vector<std::string>& keys) {
  std::erase_if(map.children, [&](const SettingsNode& child) { return std::ranges::count(keys, child.key) == 0; });
  return map;
}

void check_scales(const SettingsNode& tree) {
  const SettingsNode* stds = tree.find("model.scaling.stds");
  if (stds == nullptr || stds->origin == "command line" || tree.find("model.scaling.tuned_for") != nullptr) return;
  // A run that has saved draws no more weights.
  const SettingsNode* output = tree.find("output");
  if (output != nullptr && !io::list_checkpoints(expand_home(output->text)).empty()) return;
  for (const char* name : {"width", "widths", "layers", "heads", "kv_heads", "kv_group", "head_size", "mlp_ratio",
                           "mlp_inner", "moe", "recipe"}) {
    const SettingsNode* size = tree.find(std::string("model.") + name);
    if (size == nullptr || size->layer <= stds->layer) continue;
    throw InputError(
        "{}: model.{} is changed, but model.scaling.stds ({}) suits one shape; give it again after the change, or set "
        "model.scaling.stds=null",
        size->origin, name, stds->origin);
  }
}

fs::path presets_folder() {
  std::error_code unknown;
  return fs::read_symlink("/proc/self/exe", unknown).parent_path() / "configs";
}

SettingsNode load_config(const std::string& config) { return without_planned(load_settings(config, presets_folder())); }

std::string config_name(const std::string& config) {
  const fs::path name = (fs::path(config) / "").parent_path().filename();
  const bool has_suffix = name.extension() == ".yaml" || name.extension() == ".yml" || name.extension() == ".json";
  return has_suffix ? name.stem() : name;
}

SettingsNode load_run_config(const ConfigSource& source) {
  SettingsNode tree = load_config(source.file);
  // A run that was copied or moved carries on where it is now.
  if (const auto run = io::run_of_config(find_settings(source.file, presets_folder())))
    apply_overrides(tree, std::vector{"output=" + quote_yaml(*run)});
  apply_overrides(tree, source.overrides);
  if (const SettingsNode* sweep = tree.find("sweep")) {
    throw InputError("{}: this is a sweep; run it with `cinch sweep`", sweep->origin);
  }
  if (tree.find("output") == nullptr) apply_overrides(tree, std::vector{"output=runs/" + config_name(source.file)});
  check_scales(tree);
  return tree;
}

}  // namespace cinch::train
