#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/settings.h"
#include "model/widths.h"
#include "tools/plan/plan.h"

// `cinch shape`
namespace cinch::tools {

inline constexpr const char* kUsualShapeConfig = "depthbench";

struct ShapeRequest : PlannedJob {
  Keys wishes;  // The flags that are keys of the section `shape`, as overrides.
  Keys depths;
  bool json = false;

  // Without this, the rest is unused, and the answer is one depth and width.
  bool lists_profiles = false;
  std::optional<double> flops, seconds, kv_bytes;
  Keys shapes{"all"};
  std::vector<double> ratios{0.3, 0.6};
  std::vector<double> waists{model::kUsualWaist};
  std::string svg, sweep;  // Files to write, if not empty.
};

void shape_command(const ShapeRequest& given);

}  // namespace cinch::tools
