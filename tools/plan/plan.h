#pragma once

#include <optional>
#include <string>
#include <vector>

#include "distributed/world.h"
#include "parallel/plan/machine.h"
#include "train/setup/config_file.h"
#include "train/setup/device.h"
#include "train/setup/settings.h"

// `cinch plan`
namespace cinch::tools {

struct PlannedJob {
  train::ConfigSource config;
  std::optional<int> ranks;
  std::string gpu;
  int gpus_per_node = 0;
};

// The configuration, with the cluster that the flags name.
SettingsNode load_for_plan(const PlannedJob& request);
train::RunSettings read_for_plan(const PlannedJob& request, const SettingsNode& tree);

// With `measure` or `machine_file`, it needs no configuration.
struct PlanRequest : PlannedJob {
  bool json = false;
  bool candidates = false;
  std::string svg, trace, measure, machine_file;  // Files to write, if not empty.
};

void plan_command(const PlanRequest& request);
void write_built_in_machine(const PlanRequest& request);

struct MachineSurvey {
  parallel::Machine machine;  // So far with the built-in speeds.
  train::DeviceKind device{};
  std::vector<int> cpus;  // Of all ranks on the first one's machine.
  bool bf16 = false;      // Whether a CPU is timed in bf16 too.
  bool timed_inside = false;
  bool timed_between = false;
  // Where the ranks differ: each with a name, a count, a relative speed and its memory.
  std::vector<parallel::Machine> kinds;
};

// The two steps of --measure, which are apart because idle ranks would disturb the second. The first is collective.
MachineSurvey survey_machine(const PlanRequest& request, distributed::World& world);
void write_machine(const PlanRequest& request, MachineSurvey& survey);

// Collective. Times the links from the first rank to another on its node, and to one on another node, where there are
// such ranks.
MachineSurvey survey_links(const train::Device& opened, distributed::World& world);
// What a GPU has free for tensors.
int64_t usable_memory(const device::DeviceInfo& info);
// Collective. All ranks train a probe model at once, which shows their relative speeds.
void survey_kinds(const train::Device& device, distributed::World& world, MachineSurvey& survey);

// In one process: trains a probe model with every op timed, and fits the costs to that.
void measure_speeds(MachineSurvey& survey);

}  // namespace cinch::tools
