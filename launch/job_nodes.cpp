#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/transformed.h"
#include "launch/job.h"

namespace cinch::launch {
namespace {

// The overrides that leave to the planner all that has no bearing on the result.
Keys open_layout(const train::RunSettings& run) {
  Keys keys = parallel::Request::keys();
  keys.emplace_back("train.recompute");
  // The router's loss may be taken over it.
  if (run.model.experts == 0) keys.emplace_back("train.micro_batch");
  return transformed(keys, [](const std::string& key) { return key + "=null"; });
}

}  // namespace

void add_smaller_jobs(const JobRequest& job, const SettingsNode& tree, const train::RunSettings& run,
                      TemplateValues& values) {
  const SettingsNode open = train::with(tree, open_layout(run));
  Keys counts;
  for (int nodes = job.nodes; nodes >= job.min_nodes; --nodes) {
    try {
      train::RunSettings::read(open, nodes * job.tasks_per_node());
      counts.push_back(std::to_string(nodes));
    } catch (const InputError& error) {
      if (nodes == job.min_nodes) throw InputError("--min-nodes {}: {}", nodes, error.what());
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
