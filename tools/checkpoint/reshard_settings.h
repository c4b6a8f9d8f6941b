#pragma once

#include <string>
#include <vector>

#include "io/checkpoint/checkpoint.h"
#include "train/settings.h"

namespace cinch::tools {

// The checkpoint's settings for a run in `output` on `ranks`, with the layout left open but for the overrides. Refuses
// any override that resuming would refuse. `reshaping` comes before them, and makes it another model.
train::RunSettings resharded_settings(const io::CheckpointReader& checkpoint, const io::fs::path& output, int ranks,
                                      const std::vector<std::string>& overrides,
                                      const std::vector<std::string>& reshaping = {});

}  // namespace cinch::tools
