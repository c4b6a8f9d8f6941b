#include "cli/command.h"
#include "tools/sweep/command.h"

namespace cinch::cli {
namespace {

constexpr int kMaxJobs = 1024;

CLI::Option* declare_scheduler(CLI::App& command, launch::JobRequest& job) {
  const size_t own = command.get_options().size();
  add_job_flags(command, job);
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

Command declare_sweep(CLI::App& app) {
  const auto request = std::make_shared<tools::SweepRequest>();
  CLI::App& command = *app.add_subcommand("sweep", "Train a grid of runs, here or as a Slurm array, and tabulate them");
  add_positional(command, "CONFIG", request->job.config.file,
                 "A YAML file or a preset; or a sweep's folder, for its table")
      ->required();
  add_positional(command, "OVERRIDES", request->job.config.overrides, "key=value, for all runs");
  command.add_option("--axis", request->axes, "Add or change an axis, as 'optimizer.lr=[1e-3, 3e-3]'; may be repeated")
      ->allow_extra_args(false);
  command.add_flag("--dry-run", request->dry_run, "Check and plan all runs, and print their hours");
  add_gpu(command, request->gpu, "Plan for this GPU, in a dry run or for Slurm");
  command.add_option("-j,--jobs", request->jobs, "Runs at once (default: 1, or 8 under Slurm)")
      ->check(CLI::Range(1, kMaxJobs));
  CLI::Option* ranks = add_ranks(command, "--ranks,--gpus", request->ranks, "Ranks for each run here (default: 1)");
  add_json(command, request->json);
  ranks->excludes(declare_scheduler(command, request->job));
  // What an array's script calls.
  CLI::Option* task = command.add_option("--task", request->task)->group("");
  command.add_option("--status", request->status)->group("")->needs(task);
  return {command, [request] { return is_own_work({}) ? tools::sweep_command(*request) : 0; }};
}

}  // namespace cinch::cli
