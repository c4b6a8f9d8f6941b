#pragma once

#include "model/probe.h"

namespace cinch::model {

// A branch, as add_attention() is. Split by inner column.
Hidden add_mlp(Unit& unit, const ModelSettings& model, int64_t layer, const Activation& in, const Activation& out);
// Likewise a layer's shared experts, which are one MLP.
void add_shared_experts(Unit& unit, const ModelSettings& model, int64_t layer, const Activation& in,
                        const Activation& out);

}  // namespace cinch::model
