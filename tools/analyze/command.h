#pragma once

#include "distributed/world.h"
#include "tools/analyze/request.h"

// `cinch analyze`
namespace cinch::tools {

void analyze_command(AnalyzeRequest request, distributed::World& world);

}  // namespace cinch::tools
