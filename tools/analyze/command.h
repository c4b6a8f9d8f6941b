#pragma once

#include <set>
#include <string>
#include <vector>

#include "distributed/world.h"
#include "tools/analyze/criticality/analyze.h"
#include "tools/analyze/depth/analyze.h"

// `cinch analyze`
namespace cinch::tools {

struct AnalyzeArguments {
  depth::AnalyzeRequest request;
  std::vector<std::string> words;    // Files and overrides.
  criticality::Request criticality;  // Its own flags alone.
  std::set<std::string> given;       // The flags on the command line, by their long names.
};

void analyze_command(const AnalyzeArguments& arguments, distributed::World& world);

}  // namespace cinch::tools
