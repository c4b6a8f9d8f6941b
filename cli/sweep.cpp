#include <CLI/CLI.hpp>

#include "parallel/plan/layout.h"
#include "parallel/plan/machine.h"
#include "tools/sweep/command.h"

namespace cinch::launch {
namespace {

constexpr int kMaxJobs = 1024;

CLI::Option* declare_scheduler(CLI::App& command, JobArguments& job) {
  const size_t own = command.get_options().size();
  declare_job_flags(command, job);
  CLI::Option* scheduler = command.get_option("--scheduler");
  scheduler->required(false)->description("Write a job array, with the flags below for each run");
  // Of the schedulers of `cinch job`, only this one.
  *scheduler->get_validator(0) = CLI::IsMember({"slurm"});
  const std::vector<CLI::Option*> options = command.get_options();
  for (size_t i = own; i < options.size(); ++i) {
    if (options[i]->check_name("--mpirun") || options[i]->check_name("--restarts")) continue;
    options[i]->group("Slurm");
    if (options[i] != scheduler) options[i]->needs(scheduler);
  }
  return scheduler;
}

}  // namespace

void declare_sweep(CLI::App& app, SweepArguments& arguments) {
  CLI::App& command = *app.add_subcommand("sweep", "Train a grid of runs, here or as a Slurm array, and tabulate them");
  command
      .add_option("CONFIG", arguments.job.config.config, "A YAML file or a preset; or a sweep's folder, for its table")
      ->required()
      ->type_name("");
  command.add_option("OVERRIDES", arguments.job.config.overrides, "key=value, for all runs")->type_name("");
  command
      .add_option("--axis", arguments.axes, "Add or change an axis, as 'optimizer.lr=[1e-3, 3e-3]'; may be repeated")
      ->allow_extra_args(false);
  command.add_flag("--dry-run", arguments.dry_run, "Check and plan all runs, and print their hours");
  std::vector<std::string> cards = parallel::built_in_machines();
  std::erase(cards, "cpu");
  command.add_option("--gpu", arguments.gpu, "Plan for this card, in a dry run or for Slurm")
      ->transform(CLI::IsMember(cards, CLI::ignore_case));
  command.add_option("-j,--jobs", arguments.jobs, "Runs at once (default: 1, or 8 under Slurm)")
      ->check(CLI::Range(1, kMaxJobs));
  CLI::Option* ranks = command.add_option("--ranks,--gpus", arguments.ranks, "Ranks for each run here (default: 1)")
                           ->check(CLI::Range(1, parallel::kMaxRanks));
  command.add_flag("--json", arguments.json, "Print one JSON value");
  ranks->excludes(declare_scheduler(command, arguments.job));
  // What an array's script calls.
  CLI::Option* task = command.add_option("--task", arguments.task)->group("");
  command.add_option("--status", arguments.status)->group("")->needs(task);
}

void declare_shape(CLI::App& app, ShapeArguments& arguments) {
  CLI::App& command = *app.add_subcommand("shape", "Find the depth and width for a budget of parameters");
  command
      .add_option("CONFIG", arguments.config.config,
                  "The model to reshape: a YAML file or a preset (default: depthbench)")
      ->type_name("");
  command.add_option("OVERRIDES", arguments.config.overrides, "key=value, such as model.vocab=32000")->type_name("");
  const auto wish = [&](const char* flag, const char* key, const char* summary) {
    const auto add = [&arguments, key](const std::string& text) { arguments.wishes.push_back(key + ("=" + text)); };
    return command.add_option_function<std::string>(flag, add, summary)->type_name("N");
  };
  CLI::Option* parameters = wish("--parameters", "shape.parameters", "The budget, as 400M, 1.6B or 4e8");
  wish("--backbone", "shape.backbone", "Instead: a budget for the layers alone")->excludes(parameters);
  CLI::Option* aspect = wish("--aspect", "shape.aspect", "Width over layers");
  wish("--layers", "model.layers", "Instead: the depth (default: the model's)")->excludes(aspect);
  wish("--quantum", "shape.quantum", "The width is a multiple of it (default: lcm(32, 2 heads))");
  command.add_flag("--json", arguments.json, "Print one JSON value");
}

}  // namespace cinch::launch
