#pragma once

#include <cstdio>
#include <filesystem>
#include <string>
#include <vector>

#include "io/checkpoint/checkpoint.h"
#include "train/setup/settings.h"

namespace cinch::tools {

struct ReshardRequest {
  std::filesystem::path run;  // For its newest checkpoint, or one checkpoint.
  std::filesystem::path new_run;
  int ranks = 1;
  std::vector<std::string> overrides;
};

// The checkpoint's settings for a run in `output` on `ranks`, with the layout left open but for the overrides. Refuses
// any override that resuming would refuse. `reshaping` comes before them, and makes it another model.
train::RunSettings resharded_settings(const io::CheckpointReader& checkpoint, const io::fs::path& output, int ranks,
                                      const std::vector<std::string>& overrides,
                                      const std::vector<std::string>& reshaping = {});

// Writes a run whose one checkpoint is as a job of the new layout would have saved it. It needs no data and no device,
// and its memory does not grow with the tensors.
void reshard(const ReshardRequest& request, std::FILE* log);

}  // namespace cinch::tools
