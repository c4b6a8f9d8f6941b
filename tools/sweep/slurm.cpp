#include <algorithm>
#include <cstdio>

#include "core/error.h"
#include "core/output.h"
#include "core/text.h"
#include "launch/job.h"
#include "tools/sweep/command.h"
#include "tools/sweep/results.h"

namespace cinch::tools {
namespace {

constexpr int kUsualJobs = 8;
constexpr size_t kUsualArraySize = 1001;  // Slurm's default MaxArraySize.

void start_task(const Sweep& sweep, const SweepRun& run) {
  if (run.outcome.has_ended()) {
    std::fprintf(stderr, "%s\n", outcome_text(sweep, run).c_str());
    return;
  }
  prepare_run(sweep, run);
  std::fprintf(stderr, "%s: starting\n", run.name.c_str());
  print(sweep.folder_of(run).string() + "\n", "the result");
}

void end_task(Sweep& sweep, SweepRun& run, int status) {
  run.outcome = record_outcome(sweep, run, status);
  std::fprintf(stderr, "%s\n", outcome_text(sweep, run).c_str());
  print(fmt::format("{}\n", name_of(run.outcome.state)), "the result");
  if (run.outcome.state == RunState::Unfinished) return;  // The job may be about to be killed.
  for (Configuration& configuration : sweep.configurations) read_outcomes(sweep, configuration);
  write_results(sweep);
}

}  // namespace

size_t write_array(const SweepRequest& request, const Sweep& sweep) {
  Keys tasks;
  Keys later;
  for (const Configuration& configuration : sweep.configurations) {
    const Standing standing = standing_of(sweep, configuration);
    for (const size_t index : standing.wanted) {
      if (!configuration.runs[index].outcome.has_ended()) tasks.push_back(configuration.runs[index].task);
    }
    for (const size_t index : standing.waiting) later.push_back(configuration.runs[index].task);
  }
  const size_t first = tasks.size();
  tasks.insert(tasks.end(), later.begin(), later.end());
  if (tasks.empty()) return 0;
  const auto range = [&](size_t begin, size_t end) {
    return begin == end ? "" : fmt::format("{}-{}%{}", begin, end - 1, request.jobs > 0 ? request.jobs : kUsualJobs);
  };
  launch::TemplateValues values = launch::site_values(request.job, sweep.folder, sweep.cores, request.job.nodes == 1);
  launch::add_settings({}, values);
  values.placeholders.insert({{"config", {sweep.folder.string(), "output"}},
                              {"tasks", {tasks}},
                              {"array", {range(0, first)}},
                              {"later_array", {range(first, tasks.size())}}});
  launch::write_job_script(request.job, values, "slurm-array.in");
  if (tasks.size() > kUsualArraySize) {
    std::fprintf(
        stderr,
        "warning: unless MaxArraySize has been raised, Slurm takes only %zu tasks; split the sweep with --axis\n",
        kUsualArraySize);
  }
  return tasks.size();
}

void serve_task(const SweepRequest& request, Sweep& sweep) {
  const auto is_task = [&](const SweepRun& run) { return run.task == request.task; };
  const auto has_task = [&](const Configuration& one) { return std::ranges::any_of(one.runs, is_task); };
  const auto configuration = std::ranges::find_if(sweep.configurations, has_task);
  if (configuration == sweep.configurations.end()) {
    throw InputError("{} has no run {}; the sweep has changed since its script was written", sweep.folder.string(),
                     printable(request.task));
  }
  read_outcomes(sweep, *configuration);
  const Standing standing = standing_of(sweep, *configuration);
  for (const size_t index : standing.wanted) {
    SweepRun& run = configuration->runs[index];
    if (!is_task(run)) continue;
    return request.status ? end_task(sweep, run, *request.status) : start_task(sweep, run);
  }
  std::fprintf(
      stderr, "%s: not run, as %s\n", request.task.c_str(),
      standing.tuned ? "every learning rate has diverged" : "some learning rates have not been tried to the end");
}

}  // namespace cinch::tools
