#pragma once

#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

namespace cinch::distributed {
class World;
}

namespace cinch::tools::depth {

struct AnalyzeRequest {
  std::string run;
  std::vector<std::string> sources;  // Token files. Without any, the run's held-out data.
  std::vector<std::string> overrides;
  std::string tokenizer;                                  // If empty, the model's own.
  std::vector<std::string> only;                          // Names of analyses. Without any, all that apply.
  std::vector<std::string> windows, lengths, thresholds;  // Each is VALUE, for all analyses, or NAME=VALUE.
  int64_t seed = 0;
  std::string output;  // A folder. If empty, one within the run's.
  bool force = false;
  bool dry_run = false;
  bool json = false;
};

// Writes the folder, and returns the text for standard output. Progress goes to `log`.
std::string analyze(const AnalyzeRequest& request, distributed::World& world, std::FILE* log);

}  // namespace cinch::tools::depth
