#include "train/train.h"
#include "cli/command.h"
#include "tools/doctor/doctor.h"
#include "train/setup/config_file.h"

namespace cinch::cli {

void add_config(CLI::App& command, train::ConfigSource& config) {
  add_positional(command, "CONFIG", config.file, "A YAML file, a run's folder, or a preset such as demo, 200m or 2b")
      ->required();
  add_positional(command, "OVERRIDES", config.overrides, "key=value, such as train.steps=100; null removes a key");
}

Command declare_train(CLI::App& app) {
  const auto config = std::make_shared<train::ConfigSource>();
  CLI::App& command =
      *app.add_subcommand("train", "Train, or carry on from the run's newest checkpoint; under mpirun, on all ranks");
  add_config(command, *config);
  const auto run = [config] {
    int status = 0;
    const int failure = run_on_all_ranks([&](distributed::World& world) {
      SettingsNode tree;
      distributed::together(world, [&] { tree = train::load_run_config(*config); });
      status = train::train(tree, world, stderr);
    });
    return failure != 0 ? failure : status;
  };
  return {command, run};
}

Command declare_doctor(CLI::App& app) {
  const auto device = std::make_shared<std::string>("auto");
  CLI::App& command = *app.add_subcommand(
      "doctor", "Check libraries, devices, links between ranks and numerics; under mpirun, on all ranks");
  command.add_option("DEVICE,--device", *device, "auto, cpu or cuda; device=cuda will do too");
  return on_all_ranks(command, device, [](const std::string& word, distributed::World& world) {
    tools::doctor(word.substr(word.starts_with("device=") ? 7 : 0), world, stdout);
  });
}

}  // namespace cinch::cli
