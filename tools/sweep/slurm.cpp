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

// That of a run up to one of its rungs is "NAME@STEP".
std::string task_name(const SweepRun& run, int64_t goal) {
  return goal < run.steps ? fmt::format("{}@{}", run.task, goal) : run.task;
}

// The tasks that may be needed, in rounds of which each waits for the one before: one for each rung, one for the runs
// to the end, and one for the seeds that wait for the best learning rate.
std::vector<Keys> rounds_of(const Sweep& sweep) {
  const auto to_the_end = static_cast<size_t>(sweep.halving.rungs);
  std::vector<Keys> rounds(to_the_end + 2);
  for (const Standing& standing : standings_of(sweep)) {
    if (standing.survival.is_stopped) continue;
    for (const size_t index : standing.wanted) {
      const SweepRun& run = standing.configuration.runs[index];
      if (run.outcome.has_ended()) continue;
      for (size_t rung = run.outcome.rung_losses.size(); rung < run.rungs.size(); ++rung) {
        rounds[rung].push_back(task_name(run, run.rungs[rung]));
      }
      rounds[to_the_end].push_back(run.task);
    }
    for (const size_t index : standing.waiting) {
      const SweepRun& run = standing.configuration.runs[index];
      rounds[to_the_end + (run.tunes() ? 0 : 1)].push_back(run.task);
    }
  }
  std::erase_if(rounds, [](const Keys& round) { return round.empty(); });
  return rounds;
}

const char* why_not_run(const Standing& standing) {
  if (standing.survival.is_stopped) return "halving has stopped its configuration";
  if (!standing.survival.goes_to_the_end()) return "some runs have not reached an earlier rung";
  return standing.tuned ? "every learning rate has diverged" : "some learning rates have not been tried to the end";
}

// Returns why not, or null.
const char* start_task(const Sweep& sweep, const Standing& standing, const SweepRun& run, int64_t goal) {
  if (run.outcome.has_ended() || goal < run.goal()) {
    std::fprintf(stderr, "%s\n", outcome_text(sweep, run, goal).c_str());
    return nullptr;
  }
  if (!standing.may_train(run)) return why_not_run(standing);
  if (goal > run.goal()) return "it has not reached the rung before";
  prepare_run(sweep, run);
  std::fprintf(stderr, "%s: starting\n", run.name.c_str());
  print(sweep.folder_of(run).string() + "\n", "the result");
  return nullptr;
}

void end_task(Sweep& sweep, SweepRun& run, int64_t goal, int status) {
  run.outcome = record_outcome(sweep, run, goal, status);
  const bool has_paused = run.has_paused_at(goal);
  std::fprintf(stderr, "%s\n", outcome_text(sweep, run, goal).c_str());
  print(fmt::format("{}\n", has_paused ? "paused" : name_of(run.outcome.state)), "the result");
  if (run.outcome.state == RunState::Unfinished && !has_paused) return;  // The job may be about to be killed.
  for (Configuration& configuration : sweep.configurations) read_outcomes(sweep, configuration);
  write_results(sweep);
}

// Zero if the task is not one of this run's.
int64_t goal_of_task(const SweepRun& run, const std::string& task) {
  for (const int64_t goal : run.rungs) {
    if (task_name(run, goal) == task) return goal;
  }
  return run.task == task ? run.steps : 0;
}

}  // namespace

size_t write_array(const SweepRequest& request, Sweep sweep) {
  for (Configuration& configuration : sweep.configurations) std::ranges::for_each(configuration.runs, expect_again);
  Keys tasks;
  Keys ranges;
  for (const Keys& round : rounds_of(sweep)) {
    ranges.push_back(fmt::format("{}-{}%{}", tasks.size(), tasks.size() + round.size() - 1,
                                 request.jobs > 0 ? request.jobs : kUsualJobs));
    tasks.insert(tasks.end(), round.begin(), round.end());
  }
  if (tasks.empty()) return 0;
  launch::TemplateValues values = launch::site_values(request.job, sweep.folder, sweep.cores, request.job.nodes == 1);
  launch::add_settings({}, values);
  values.placeholders.insert({{"config", {sweep.folder.string(), "output"}},
                              {"tasks", {tasks}},
                              {"array", {ranges.front()}},
                              {"later_array", {join(std::span(ranges).subspan(1), " ")}}});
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
  const auto is_task = [&](const SweepRun& run) { return goal_of_task(run, request.task) > 0; };
  const auto has_task = [&](const Configuration& one) { return std::ranges::any_of(one.runs, is_task); };
  const auto configuration = std::ranges::find_if(sweep.configurations, has_task);
  if (configuration == sweep.configurations.end()) {
    throw InputError("{} has no run {}; the sweep has changed since its script was written", sweep.folder.string(),
                     printable(request.task));
  }
  for (Configuration& one : sweep.configurations) {
    if (sweep.halving.rungs > 0 || &one == &*configuration) read_outcomes(sweep, one);
  }
  const Standing standing = standings_of(sweep)[configuration - sweep.configurations.begin()];
  const char* why_not = why_not_run(standing);
  for (const size_t index : standing.wanted) {
    SweepRun& run = configuration->runs[index];
    const int64_t goal = goal_of_task(run, request.task);
    if (goal == 0) continue;
    if (request.status) return end_task(sweep, run, goal, *request.status);
    why_not = start_task(sweep, standing, run, goal);
  }
  if (why_not != nullptr) std::fprintf(stderr, "%s: not run, as %s\n", request.task.c_str(), why_not);
}

}  // namespace cinch::tools
