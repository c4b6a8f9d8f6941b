#pragma once

#include <cstdio>

#include "core/settings_tree.h"
#include "distributed/world.h"
#include "tools/analyze/request.h"

namespace cinch::tools::criticality {

// These return the text for standard output. Progress goes to `log`. `tree` has the overrides already.
std::string analyze_settings(const AnalyzeRequest& request, const SettingsNode& tree, distributed::World& world,
                             std::FILE* log);
std::string analyze_stored(const AnalyzeRequest& request, distributed::World& world, std::FILE* log);

}  // namespace cinch::tools::criticality
