#pragma once

#include "model/probe.h"
#include "model/settings.h"
#include "model/unit.h"

namespace cinch::model {

// A branch, as add_attention() is: dropless top-k routing over SwiGLU experts. Each expert is split over the tensor
// group by inner column, and the experts over the ranks of the expert group.
Hidden add_experts(Unit& unit, const ModelSettings& model, int64_t layer, const Activation& in, const Activation& out);

}  // namespace cinch::model
