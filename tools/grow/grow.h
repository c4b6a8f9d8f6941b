#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "tools/grow/operation.h"

namespace cinch::tools::grow {

struct GrowRequest {
  std::filesystem::path run;  // For its newest checkpoint, or one checkpoint.
  std::filesystem::path new_run;
  std::vector<Operation> operations;
  double noise = 0.1;
  int ranks = 1;
  std::vector<std::string> overrides;
  std::vector<std::string> data;  // Files to measure the loss on, in place of the run's.
  int64_t tokens = 4096;          // To measure it on. Zero for no loss.
  bool json = false;
};

// Writes a run that carries on from the checkpoint with the changed model, and prints how the two compare. It needs no
// device, and never holds the whole model.
void grow_command(const GrowRequest& request);

}  // namespace cinch::tools::grow
