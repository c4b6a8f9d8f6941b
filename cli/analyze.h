#pragma once

#include "tools/analyze/criticality/analyze.h"
#include "tools/analyze/depth/analyze.h"

namespace CLI {
class App;
}

namespace cinch::launch {

struct AnalyzeArguments {
  tools::depth::AnalyzeRequest request;
  std::vector<std::string> words;           // Files and overrides.
  tools::criticality::Request criticality;  // Its own flags alone.
  const CLI::App* command = nullptr;
};

void declare_analyze(CLI::App& app, AnalyzeArguments& arguments);

// Reports its own errors, and returns the exit status.
int analyze_command(const AnalyzeArguments& arguments);

}  // namespace cinch::launch
