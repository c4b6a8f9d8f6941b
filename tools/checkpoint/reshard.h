#pragma once

#include <cstdio>
#include <filesystem>
#include <string>
#include <vector>

namespace cinch::tools {

struct ReshardRequest {
  std::filesystem::path run;  // For its newest checkpoint, or one checkpoint.
  std::filesystem::path new_run;
  int ranks = 1;
  std::vector<std::string> overrides;
};

// Writes a run whose one checkpoint is as a job of the new layout would have saved it. It needs no data and no device,
// and its memory does not grow with the tensors.
void reshard(const ReshardRequest& request, std::FILE* log);

}  // namespace cinch::tools
