#pragma once

#include <vector>

#include "model/settings.h"
#include "model/unit.h"

namespace cinch::model {

// The whole model in forward order. Every placement gives the same units with the same phases, on its own boxes.
std::vector<Unit> build_units(const ModelSettings& model, const Placement& placement);

// Every logical tensor once, in order of first use.
std::vector<Parameter> list_parameters(const std::vector<Unit>& units);
std::vector<TensorShape> tensors_of(const ModelSettings& model);

}  // namespace cinch::model
