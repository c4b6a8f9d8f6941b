#include "tools/sweep/command.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "core/error.h"
#include "core/output.h"
#include "core/text.h"
#include "distributed/launcher.h"
#include "io/file/lock.h"
#include "launch/job_values.h"
#include "tools/sweep/results.h"

namespace cinch::launch {
namespace {

namespace fs = std::filesystem;

void print_results(const SweepArguments& arguments, const tools::Sweep& sweep) {
  print_result(arguments.json      ? tools::results_json(sweep)
               : arguments.dry_run ? tools::forecast_text(sweep)
                                   : tools::results_text(sweep));
}

int visit_folder(const SweepArguments& arguments, const fs::path& folder) {
  if (!arguments.job.config.overrides.empty() || !arguments.axes.empty() || !arguments.is_local() ||
      arguments.jobs > 0 || arguments.ranks > 1 || !arguments.gpu.empty()) {
    throw InputError("{} is a sweep's folder, which only gives its table; to carry on, name the sweep's file or preset",
                     folder.string());
  }
  tools::Sweep sweep = tools::read_grid(folder);
  if (!arguments.task.empty()) {
    serve_task(arguments, sweep);
    return 0;
  }
  for (tools::Configuration& configuration : sweep.configurations) tools::read_outcomes(sweep, configuration);
  // It may be someone else's.
  if (!arguments.dry_run && access(folder.c_str(), W_OK) == 0) tools::write_results(sweep);
  print_results(arguments, sweep);
  return 0;
}

void check_flags(const SweepArguments& arguments) {
  if (distributed::launch_info().tasks > 1) {
    throw InputError("start cinch sweep as one process, with --ranks {}; it runs mpirun for each run",
                     distributed::launch_info().tasks);
  }
  if (!arguments.task.empty()) {
    throw InputError("{} is not a sweep's folder; write the script again", arguments.job.config.config);
  }
  if (arguments.is_local()) {
    if (arguments.gpu.empty() || arguments.dry_run) return;
    throw InputError("--gpu is for --dry-run or --scheduler slurm; runs here take the device at hand");
  }
  check_job_flags(arguments.job);
  check_script_file(arguments.job);
  if (!arguments.gpu.empty() && arguments.job.gpus == 0 && arguments.job.directives.empty()) {
    throw InputError("--gpu {} plans for GPUs, but the job asks for none; add --gpus-per-node", arguments.gpu);
  }
  if (arguments.json && !arguments.dry_run && arguments.job.script.empty()) {
    throw InputError("--json and the script cannot share standard output; add -o FILE");
  }
}

void open_folder(const tools::Sweep& sweep, io::FolderLock& claim) {
  std::error_code error;
  fs::create_directories(sweep.folder, error);
  if (!error && access(sweep.folder.c_str(), W_OK) != 0) error = {errno, std::generic_category()};
  if (error)
    throw InputError("output: cannot write to {}: {}; choose another output", sweep.folder.string(), error.message());
  claim.take();
  tools::write_grid(sweep);
  tools::write_results(sweep);
}

}  // namespace

void print_result(const std::string& text) { print(text, "the result"); }

std::string outcome_text(const tools::Sweep& sweep, const tools::SweepRun& run) {
  const tools::Outcome& outcome = run.outcome;
  if (outcome.state == tools::RunState::Done)
    return fmt::format("done, with {} {:.4f}", sweep.metric, sweep.loss_of(run));
  if (outcome.message.empty()) return fmt::format("stopped after step {} of {}", outcome.step, run.steps);
  return fmt::format("{}: {}", name_of(outcome.state), outcome.message);
}

int sweep_command(const SweepArguments& arguments) {
  let_writes_fail();
  const fs::path named = expand_home(arguments.job.config.config);
  if (tools::is_sweep_folder(named)) return visit_folder(arguments, named);
  check_flags(arguments);
  CheckedSweep checked = check_sweep(arguments);
  tools::Sweep& sweep = checked.sweep;
  if (arguments.dry_run) {
    print_results(arguments, sweep);
    return 0;
  }
  io::FolderLock claim(sweep.folder);
  if (arguments.is_local()) {
    const std::vector<std::string> seats = local_seats(arguments, checked.on_gpus);
    open_folder(sweep, claim);
    const int status = run_here(arguments, seats, sweep);
    print_results(arguments, sweep);
    return status;
  }
  const size_t tasks = write_array(arguments, checked);
  open_folder(sweep, claim);
  if (tasks == 0) {
    std::fprintf(stderr, "all runs have ended, so there is no script\n");
  } else {
    std::fprintf(stderr, "the array has %s; `cinch sweep %s` gives the table so far\n",
                 counted(static_cast<int64_t>(tasks), "task").c_str(), sweep.folder.c_str());
  }
  if (arguments.json) print_results(arguments, sweep);
  return 0;
}

}  // namespace cinch::launch
