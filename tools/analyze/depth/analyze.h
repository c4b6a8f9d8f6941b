#pragma once

#include <cstdio>

#include "distributed/world.h"
#include "tools/analyze/request.h"

namespace cinch::tools::depth {

// Writes the folder, and returns the text for standard output. Progress goes to `log`.
std::string analyze(const AnalyzeRequest& request, distributed::World& world, std::FILE* log);

}  // namespace cinch::tools::depth
