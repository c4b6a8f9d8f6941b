#include "launch/commands.h"

#include <cstdio>
#include <filesystem>

#include "core/output.h"
#include "core/yaml.h"
#include "distributed/launcher.h"
#include "distributed/world.h"
#include "io/run/run_directory.h"
#include "launch/tasks.h"
#include "train/settings.h"

namespace cinch::launch {

namespace fs = std::filesystem;

namespace {

// Ranks work on one model. With commands of their own, they would compute a mixture, or wait for each other for ever.
void check_same_command(distributed::World& world) {
  const std::string first = distributed::on_first_rank(world, command_line);
  distributed::together(world, [&] {
    if (command_line() == first) return;
    throw InputError(
        "the arguments differ from rank 0's, but the ranks of this command work as one. Give all the same, or give "
        "each command its own mpirun or srun");
  });
}

}  // namespace

void check_scales(const SettingsNode& tree) {
  const SettingsNode* stds = tree.find("model.scaling.stds");
  if (stds == nullptr || stds->origin == "command line" || tree.find("model.scaling.tuned_for") != nullptr) return;
  // A run that has saved draws no more weights.
  const SettingsNode* output = tree.find("output");
  if (output != nullptr && !io::list_checkpoints(expand_home(output->text)).empty()) return;
  for (const char* name :
       {"width", "widths", "layers", "heads", "kv_heads", "head_size", "mlp_ratio", "mlp_inner", "moe", "recipe"}) {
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

SettingsNode load_config(const std::string& config) {
  return train::without_planned(load_settings(config, presets_folder()));
}

std::string config_name(const std::string& config) {
  const fs::path name = fs::path(config).filename();
  const bool has_suffix = name.extension() == ".yaml" || name.extension() == ".yml" || name.extension() == ".json";
  return has_suffix ? name.stem() : name;
}

SettingsNode load(const ConfigArguments& arguments) {
  SettingsNode tree = load_config(arguments.config);
  // A run that was copied or moved carries on where it is now.
  if (const auto run = io::run_of_config(arguments.config))
    apply_overrides(tree, std::vector{"output=" + quote_yaml(*run)});
  apply_overrides(tree, arguments.overrides);
  if (const SettingsNode* sweep = tree.find("sweep")) {
    throw InputError("{}: this is a sweep; run it with `cinch sweep`", sweep->origin);
  }
  if (tree.find("output") == nullptr)
    apply_overrides(tree, std::vector{"output=runs/" + config_name(arguments.config)});
  check_scales(tree);
  return tree;
}

int report(const std::exception& error) {
  std::fprintf(stderr, "cinch: error: %s\n", error.what());
  const auto* known = dynamic_cast<const Error*>(&error);
  return known != nullptr ? known->exit_status() : kExitFailure;
}

int on_all_ranks(const std::function<void(distributed::World&)>& work) {
  let_writes_fail();
  const std::unique_ptr<distributed::World> world = distributed::join_world();
  const distributed::LaunchInfo launch = distributed::launch_info();
  if (launch.tasks > 0 && launch.tasks != world->size()) {
    const InputError error(
        "the launcher started {} tasks, but MPI sees {}; use the mpirun of the MPI that cinch was built "
        "with, or srun --mpi=pmix (Open MPI) or --mpi=pmi2 (MPICH)",
        launch.tasks, world->size());
    return launch.rank == 0 ? report(error) : error.exit_status();
  }
  try {
    check_same_command(*world);
    work(*world);
    return 0;
  } catch (const distributed::SharedError& error) {
    return world->rank() == 0 ? report(error) : error.exit_status();
  } catch (const std::exception& error) {
    if (world->size() == 1) return report(error);
    world->abort(report(RunError("on rank {}: {}", world->rank(), error.what())));
  }
  return kExitFailure;
}

}  // namespace cinch::launch
