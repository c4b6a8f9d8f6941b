#pragma once

#include <vector>

#include "distributed/world.h"
#include "parallel/plan/machine.h"
#include "train/settings.h"

// Describes the machine at hand for the planner, in two steps: idle ranks would disturb the second.
namespace cinch::tools {

struct MachineSurvey {
  parallel::Machine machine;  // So far with the built-in speeds.
  train::DeviceKind device{};
  std::vector<int> cpus;  // Of all ranks on the first one's machine.
  bool bf16 = false;      // Whether a CPU is timed in bf16 too.
  bool timed_inside = false;
  bool timed_between = false;
};

// Collective. Times the links from the first rank to another on its node, and to one on another node, where there are
// such ranks.
MachineSurvey survey_links(train::DeviceKind device, distributed::World& world);

// In one process: trains a probe model with every op timed, and fits the costs to that.
void measure_speeds(MachineSurvey& survey);

}  // namespace cinch::tools
