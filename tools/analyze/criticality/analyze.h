#pragma once

#include <cstdint>
#include <cstdio>
#include <optional>
#include <string>
#include <vector>

#include "core/settings_tree.h"
#include "tools/analyze/depth/analyze.h"

namespace cinch::tools::criticality {

struct Request {
  depth::AnalyzeRequest common;  // Its `run` may name settings, and its choice of analyses plays no part.
  bool measure = false;
  std::string tune;                      // A settings file to write.
  double added = 0.5;                    // G, of tuning.
  std::vector<std::string> coordinates;  // Of width, depth and both.
  int64_t steps = 3;
  std::optional<int64_t> draws, windows, length;
};

// These return the text for standard output. Progress goes to `log`. `tree` has the overrides already.
std::string analyze_settings(const Request& request, const SettingsNode& tree, distributed::World& world,
                             std::FILE* log);
std::string analyze_stored(const Request& request, distributed::World& world, std::FILE* log);

}  // namespace cinch::tools::criticality
