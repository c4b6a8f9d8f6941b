#pragma once

#include "model/probe.h"

namespace cinch::model {

// A layer of a plain MLP, which replaces the stream: z' = skip z + b + W act(z). Split by the columns of W.
Hidden add_plain_layer(Unit& unit, const ModelSettings& model, int64_t layer);

}  // namespace cinch::model
