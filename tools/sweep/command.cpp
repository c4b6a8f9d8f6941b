#include "tools/sweep/command.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "core/error.h"
#include "core/output.h"
#include "core/text.h"
#include "distributed/launcher.h"
#include "io/file/lock.h"
#include "launch/job.h"
#include "tools/sweep/results.h"

namespace cinch::tools {
namespace {

namespace fs = std::filesystem;

void print_results(const SweepRequest& request, const Sweep& sweep) {
  print(request.json ? results_json(sweep) : request.dry_run ? plan_table(sweep) : results_text(sweep), "the result");
}

int visit_folder(const SweepRequest& request, const fs::path& folder) {
  if (!request.job.config.overrides.empty() || !request.axes.empty() || !request.is_local() || request.jobs > 0 ||
      request.ranks > 1 || !request.gpu.empty()) {
    throw InputError("{} is a sweep's folder, which only gives its table; to carry on, name the sweep's file or preset",
                     folder.string());
  }
  Sweep sweep = read_grid(folder);
  if (!request.task.empty()) {
    serve_task(request, sweep);
    return 0;
  }
  for (Configuration& configuration : sweep.configurations) read_outcomes(sweep, configuration);
  // It may be someone else's.
  if (!request.dry_run && access(folder.c_str(), W_OK) == 0) write_results(sweep);
  print_results(request, sweep);
  return 0;
}

void check_flags(const SweepRequest& request) {
  if (distributed::launch_info().tasks > 1) {
    throw InputError("start cinch sweep as one process, with --ranks {}; it runs mpirun for each run",
                     distributed::launch_info().tasks);
  }
  if (!request.task.empty()) {
    throw InputError("{} is not a sweep's folder; write the script again", request.job.config.file);
  }
  if (request.is_local()) {
    if (request.gpu.empty() || request.dry_run) return;
    throw InputError("--gpu is for --dry-run or --scheduler slurm; runs here take the device at hand");
  }
  launch::check_job_flags(request.job);
  launch::check_script_file(request.job);
  if (!request.gpu.empty() && request.job.gpus == 0 && request.job.directives.empty()) {
    throw InputError("--gpu {} plans for GPUs, but the job asks for none; add --gpus-per-node", request.gpu);
  }
  if (request.json && !request.dry_run && request.job.script.empty()) {
    throw InputError("--json and the script cannot share standard output; add -o FILE");
  }
}

void open_folder(const Sweep& sweep, io::FolderLock& lock) {
  std::error_code error;
  fs::create_directories(sweep.folder, error);
  if (!error && access(sweep.folder.c_str(), W_OK) != 0) error = {errno, std::generic_category()};
  if (error)
    throw InputError("output: cannot write to {}: {}; choose another output", sweep.folder.string(), error.message());
  lock.take();
  write_grid(sweep);
  write_results(sweep);
}

}  // namespace

int sweep_command(const SweepRequest& request) {
  let_writes_fail();
  const fs::path named = expand_home(request.job.config.file);
  if (is_sweep_folder(named)) return visit_folder(request, named);
  check_flags(request);
  Sweep sweep = check_sweep(request);
  if (request.dry_run) {
    print_results(request, sweep);
    return 0;
  }
  io::FolderLock lock(sweep.folder);
  if (request.is_local()) {
    const std::vector<std::string> gpus = assign_gpus(request, sweep.on_gpus);
    open_folder(sweep, lock);
    const int status = run_here(request, gpus, sweep);
    print_results(request, sweep);
    return status;
  }
  const size_t tasks = write_array(request, sweep);
  open_folder(sweep, lock);
  if (tasks == 0) {
    std::fprintf(stderr, "all runs have ended, so there is no script\n");
  } else {
    std::fprintf(stderr, "the array has %s; `cinch sweep %s` gives the table so far\n",
                 counted(static_cast<int64_t>(tasks), "task").c_str(), sweep.folder.c_str());
  }
  if (request.json) print_results(request, sweep);
  return 0;
}

}  // namespace cinch::tools
