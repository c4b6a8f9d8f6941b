#pragma once

#include <cstdint>

#include "model/settings.h"
#include "train/setup/settings.h"

// What a model costs, whatever its layout.
namespace cinch::tools {

struct ParameterCount {
  int64_t total = 0;
  int64_t backbone = 0;  // What lies in the layers.
};

ParameterCount count_parameters(const model::ModelSettings& model);
// Of training.
int64_t flops_per_token(const train::RunSettings& run);
// Of one whole sequence, in the run's precision and without padding. A layer with a window keeps only that.
int64_t kv_cache_bytes(const train::RunSettings& run);

}  // namespace cinch::tools
