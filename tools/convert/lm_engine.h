#pragma once

#include "tools/convert/foreign_config.h"

namespace cinch::tools::convert {

// The settings of a pretraining file of the variable-width paper's code, for a job of so many GPUs (zero if unknown).
ResolvedSettings from_lm_engine(ForeignConfig& config, int gpus);

}  // namespace cinch::tools::convert
