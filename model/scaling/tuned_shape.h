#pragma once

#include "model/settings.h"

namespace cinch::model {

// For model.scaling.tuned_for: a number that stands for all sizes within the model, its activation and its design.
int64_t shape_digest(const ModelSettings& model);

}  // namespace cinch::model
