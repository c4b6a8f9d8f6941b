#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/settings.h"
#include "optim/schedule.h"
#include "tools/shape/command.h"

// The widest model of each width profile that keeps to a budget, and what each costs.
namespace cinch::tools {

struct SizedProfile {
  std::string name;
  Keys overrides;  // That give the configuration this shape.
  int64_t width = 0;
  std::vector<int64_t> widths;
  int64_t parameters = 0;
  int64_t flops_per_token = 0;
  int64_t kv_bytes = 0;
  double step_seconds = 0;
  std::string layout;
  bool fits = true;          // The cluster's memory.
  double budget_share = 0;   // Of the budget that binds.
  bool is_efficient = true;  // No other has as many parameters, at no more of any cost.
};

struct Frontier {
  std::vector<SizedProfile> profiles;  // The first is the baseline, of constant width.
  std::string machine;
  bool is_measured = false;
  int ranks = 1;
  std::string precision;
  std::vector<std::string> warnings;
  // For the sweep. These are the ones that were given, with absolute paths.
  ResolvedSettings settings;
  optim::Schedule schedule;
  uint64_t seed = 0;
};

// `tree` has the request's wishes.
Frontier find_frontier(const ShapeRequest& request, SettingsNode tree);

// frontier_view.cpp

// What tells these files from others.
inline constexpr const char* kFrontierSvgMark = "<!-- cinch shape -->";
inline constexpr const char* kFrontierSweepMark =
    "# Written by `cinch shape`, which replaces it while this line is here.\n";

std::string frontier_text(const Frontier& frontier);
std::string frontier_json(const Frontier& frontier);
std::string frontier_svg(const Frontier& frontier);
std::string frontier_sweep(const Frontier& frontier);

}  // namespace cinch::tools
