#pragma once

#include <functional>
#include <set>
#include <span>
#include <string>

#include "model/settings.h"
#include "model/unit.h"

// Takes the work for frozen weights out of finished units, so that no layer or design needs to know of them.
namespace cinch::model {

// The tensors of the weights that are frozen in all their parts. One that shares its matmul with a trained tensor, as
// a query may with a key or an expert with another, is not among them, whichever parts a rank holds.
std::set<std::string> frozen_weights(const ModelSettings& model,
                                     const std::function<bool(const Parameter&)>& is_frozen);

// Leaves out the gradients of ModelSettings::frozen.
void freeze(Unit& unit, const ModelSettings& model);
// Of the whole model: that, and all of backward before the first weight that is trained.
void freeze(std::span<Unit> units, const ModelSettings& model);

}  // namespace cinch::model
