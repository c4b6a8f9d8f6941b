#include <algorithm>

#include "cli/command.h"
#include "core/error.h"
#include "core/text.h"
#include "launch/job.h"

namespace cinch::cli {
namespace {

constexpr int kMaxCores = 1024;
constexpr int kMaxGibibytes = 1 << 20;
constexpr int kMaxRestarts = 1000;
// Slurm's limit is 65,535.
constexpr int kMaxWarning = 12 * 3600;

// A bare number and 12:30 are refused, since each scheduler reads them in units of its own.
int64_t parse_time(const std::string& text) {
  std::string shape;  // The text with a '#' for each number.
  std::vector<int64_t> n;
  for (const char c : text) {
    if (c < '0' || c > '9') {
      shape += c == '#' ? '?' : c;
    } else if (!shape.ends_with('#')) {
      shape += '#';
      n.push_back(c - '0');
    } else {
      n.back() = std::min<int64_t>(10 * n.back() + (c - '0'), INT32_MAX);
    }
  }
  int64_t seconds = 0;
  if (shape == "#m") seconds = 60 * n[0];
  if (shape == "#h") seconds = 3600 * n[0];
  if (shape == "#d") seconds = 86400 * n[0];
  if (shape == "#:#:#") n.insert(n.begin(), 0);
  if ((shape == "#:#:#" || shape == "#-#:#:#") && n[2] < 60 && n[3] < 60) {
    seconds = 86400 * n[0] + 3600 * n[1] + 60 * n[2] + n[3];
  }
  if (seconds == 0 || seconds > 366 * 86400) {
    throw InputError("--time {}: write up to a year as 90m, 12h, 2d, 12:00:00 or 1-12:00:00", printable(text));
  }
  return seconds;
}

void add_resources(CLI::App& command, launch::JobRequest& job) {
  add_ranks(command, "--nodes", job.nodes, "Nodes (default: 1)");
  CLI::Option* gpus = add_ranks(command, "--gpus-per-node", job.gpus, "GPUs on each node, a rank each");
  add_ranks(command, "--tasks-per-node", job.tasks, "CPU ranks on each node (default: 1)")->excludes(gpus);
  command.add_option("--cores-per-task", job.cores, "Cores for each rank (default: `threads`, or 4 with a GPU, or 1)")
      ->check(CLI::Range(1, kMaxCores));
  command.add_option("--mem", job.gibibytes, "GiB of memory on each node (default: under Slurm, all of it)")
      ->type_name("GIB")
      ->check(CLI::Range(1, kMaxGibibytes));
  command.add_option_function<std::string>(
      "--time", [&job](const std::string& text) { job.seconds = parse_time(text); },
      "The time limit: 90m, 12h, 2d, 12:00:00 or 1-12:00:00");
  command.add_option("--account", job.account, "The account or project to charge");
  command.add_option("--partition,--queue", job.partition, "The partition or queue");
  command.add_option("--name", job.name, "The job's name (default: that of the run's folder)");
  command
      .add_option("--directive", job.directives, "One more option for the scheduler, as --qos=high; may be repeated")
      ->allow_extra_args(false);
  command.add_option("--hostfile", job.hostfile, "The hosts, for --scheduler mpirun")->type_name("FILE");
}

}  // namespace

void add_job_flags(CLI::App& command, launch::JobRequest& job) {
  const std::vector<std::string> names(launch::kSchedulerNames.begin(), launch::kSchedulerNames.end());
  const auto choose = [&job, names](const std::string& name) {
    job.scheduler = static_cast<launch::Scheduler>(std::ranges::find(names, name) - names.begin());
  };
  command.add_option_function<std::string>("--scheduler", choose, "What will run the script")
      ->required()
      ->check(CLI::IsMember(names));
  command.add_option("-o,--script", job.script, "Write the script here, not to standard output")->type_name("FILE");
  command.add_option("--template", job.own_template, "A template of your own")->type_name("FILE");
  add_resources(command, job);
  command.add_option("--log", job.log, "The log to append to (default: NAME.log)")->type_name("FILE");
  command.add_option("--site", job.site, "A bash file to source, for modules and environment")->type_name("FILE");
  command.add_option("--container", job.container, "Words before each rank's command: 'apptainer exec --nv x.sif'");
  command.add_option("--binary", job.binary, "Where the ranks find cinch (default: this program)")->type_name("FILE");
  command.add_option("--mpi", job.mpi, "For srun --mpi (default: pmix, pmi2 or cray_shasta, as suits this build)");
  command.add_option("--mpirun", job.mpirun, "The launcher outside Slurm, with any options (default: mpirun)");
  command.add_option("--restarts", job.restarts, "The most restarts after failures (default: 3)")
      ->check(CLI::Range(0, kMaxRestarts));
  command.add_option("--warning", job.warning, "Seconds before the time limit at which to save (default: 120)")
      ->check(CLI::Range(1, kMaxWarning));
}

Command declare_job(CLI::App& app) {
  const auto request = std::make_shared<launch::JobRequest>();
  CLI::App& command =
      *app.add_subcommand("job", "Write a script for Slurm, PBS, LSF or mpirun that sees a run through");
  add_config(command, request->config);
  add_job_flags(command, *request);
  add_gpu(command, request->gpu, "The GPU to check the memory and foresee the duration for (default: h100)");
  add_ranks(command, "--min-nodes", request->min_nodes, "Carry on without nodes that are lost, down to so many");
  return as_one_task(command, request, launch::job_command, &launch::JobRequest::script);
}

}  // namespace cinch::cli
