#pragma once

#include <optional>
#include <string>

#include "tools/plan/measure.h"
#include "train/setup/config_file.h"

// `cinch plan`
namespace cinch::tools {

struct PlanRequest {
  train::ConfigSource config;  // Its `file` may be empty with `measure`.
  std::optional<int> ranks;
  std::string gpu;
  int gpus_per_node = 0;
  bool json = false;
  bool candidates = false;
  std::string svg, trace, measure;  // Files to write, if not empty.
};

// The two steps of --measure. The first is collective.
MachineSurvey survey_machine(const PlanRequest& request, distributed::World& world);
void write_machine(const PlanRequest& request, MachineSurvey& survey);

void plan_command(const PlanRequest& request);

}  // namespace cinch::tools
