#pragma once

#include <functional>

#include "model/settings.h"
#include "model/unit.h"

// The residual design, Pre-LN: how a half layer reads and writes the stream, and how the stream is finished.
namespace cinch::model {

using Branch = std::function<void(const Activation& in, const Activation& out)>;

// x += residual_mult * branch(norm(x)), on as many of the stream's first coordinates as the gain has.
// With `recompute`, backward runs the branch again from the norm's result.
void add_residual(Unit& unit, const ModelSettings& model, const Parameter& gain, bool recompute, const Branch& branch);

// x = norm(x), likewise.
void add_final_norm(Unit& unit, const ModelSettings& model, const Parameter& gain);

}  // namespace cinch::model
