#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/text.h"
#include "core/transformed.h"
#include "launch/job.h"
#include "parallel/view/view.h"

namespace cinch::launch {
namespace {

// The search for a job that fits doubles the nodes up to so many ranks, and at least once.
constexpr int kMostRanksToOffer = 256;

// The overrides that leave to the planner all that has no bearing on the result.
Keys open_layout(const train::RunSettings& run) {
  Keys keys = parallel::Request::keys();
  keys.emplace_back("train.recompute");
  // The router's loss may be taken over it.
  if (run.model.experts == 0) keys.emplace_back("train.micro_batch");
  return transformed(keys, [](const std::string& key) { return key + "=null"; });
}

train::RunSettings run_on(const JobRequest& job, const SettingsNode& tree, int nodes) {
  return train::RunSettings::read(job.gpu.empty() ? tree : train::with(tree, {"parallel.machine=" + job.gpu}),
                                  nodes * job.tasks_per_node());
}

parallel::Choice choose_on(const JobRequest& job, const SettingsNode& tree, int nodes) {
  const train::RunSettings run = run_on(job, tree, nodes);
  train::Site site{.ranks_per_node = nodes > 1 ? job.tasks_per_node() : 0};
  if (job.gibibytes > 0 && !run.execution.on_gpu) site.memory = (int64_t{job.gibibytes} << 30) / job.tasks_per_node();
  return run.choose(site);
}

bool fits_on(const JobRequest& job, const SettingsNode& tree, int nodes) {
  try {
    return choose_on(job, tree, nodes).candidates.front().fits;
  } catch (const InputError&) {
    return false;
  }
}

std::string shortage(const JobRequest& job, const parallel::Choice& choice) {
  const parallel::Machine& machine = choice.plan.machine;
  return fmt::format("the leanest layout found takes {} on a rank, which does not fit {}",
                     as_bytes(std::llround(choice.candidates.front().bytes)),
                     machine.on_gpu      ? fmt::format("the GPU ({})", machine.name)
                     : job.gibibytes > 0 ? fmt::format("--mem {}", job.gibibytes)
                                         : as_bytes(machine.memory));
}

// From the change that costs nothing to those that need more nodes.
std::string way_out(const JobRequest& job, const SettingsNode& tree, const train::RunSettings& run) {
  Keys fixed = open_layout(run);
  std::erase_if(fixed, [&](const std::string& word) { return tree.find(word.substr(0, word.find('='))) == nullptr; });
  const SettingsNode open = train::with(tree, fixed);
  if (!fixed.empty() && fits_on(job, open, job.nodes)) return "It would fit with " + join(fixed, " ");
  const int most = std::max(2 * job.nodes, kMostRanksToOffer / job.tasks_per_node());
  for (int nodes = 2 * job.nodes; nodes <= most; nodes *= 2) {
    if (!fits_on(job, open, nodes)) continue;
    fixed.push_back(fmt::format("--nodes {}", nodes));
    return "It would fit with " + join(fixed, " ");
  }
  return "More nodes do not seem to help; lower data.sequence, or take a smaller model";
}

}  // namespace

std::string check_plan(const JobRequest& job, const SettingsNode& tree, const train::RunSettings& run) {
  train::ranks_with_gpus(job.gpu, job.ranks());
  if (const SettingsNode* own = tree.find("parallel.machine");
      own != nullptr && !job.gpu.empty() && own->text != job.gpu) {
    throw InputError("the job would run with parallel.machine = {}, not with --gpu {}; keep one of them",
                     printable(own->text), job.gpu);
  }
  const parallel::Choice choice = choose_on(job, tree, job.nodes);
  const bool is_assumed = job.gpu.empty() && run.machine.name.empty() && run.machine.file.empty();
  if (!choice.candidates.front().fits) {
    throw InputError("{}. {}{}", shortage(job, choice), way_out(job, tree, run),
                     is_assumed && run.execution.on_gpu
                         ? ". For another GPU, name it with --gpu, or give its GiB as parallel.memory"
                         : "");
  }
  const parallel::Plan& plan = choice.plan;
  return fmt::format("layout   {}\nduration {} a step, {}, simulated for {}{}\n", parallel::summary(plan.layout),
                     with_seconds(plan.simulation.seconds), parallel::duration_text(plan, run.loop.steps),
                     plan.machine.name, is_assumed && run.execution.on_gpu ? "; name another GPU with --gpu" : "");
}

void add_smaller_jobs(const JobRequest& job, const SettingsNode& tree, const train::RunSettings& run,
                      TemplateValues& values) {
  const SettingsNode open = train::with(tree, open_layout(run));
  // Any nodes may be those that are left.
  JobRequest worst = job;
  const std::vector<parallel::Machine> kinds = parallel::built_in_machine(job.gpu).value_or(parallel::Machine{}).kinds;
  if (!kinds.empty()) worst.gpu = std::ranges::min(kinds, {}, &parallel::Machine::memory).name;
  try {
    const parallel::Choice least = choose_on(worst, open, job.min_nodes);
    if (!least.candidates.front().fits) throw InputError("{}; raise it", shortage(job, least));
  } catch (const InputError& error) {
    throw InputError("--min-nodes {}: {}", job.min_nodes, error.what());
  }
  Keys counts;
  for (int nodes = job.nodes; nodes >= job.min_nodes; --nodes) {
    try {
      run_on(job, open, nodes);
      counts.push_back(std::to_string(nodes));
    } catch (const InputError&) {
      continue;  // The ranks cannot share the batch.
    }
  }
  values.placeholders.insert({{"node_counts", {counts}},
                              {"open_layout", {open_layout(run)}},
                              {"patience", {std::llround(std::clamp(run.loop.timeout, 10.0, 60.0))}}});
  // Or the scheduler would end the job with its node.
  if (job.scheduler == Scheduler::Slurm) values.directives.emplace_back("--no-kill");
  if (job.scheduler == Scheduler::Pbs) values.directives.emplace_back("-W tolerate_node_failures=all");
}

}  // namespace cinch::launch
