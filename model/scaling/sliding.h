#pragma once

#include "model/scaling/scaling.h"

// The parametrization of Sliding Networks. docs/reference/parametrizations.md has its table, and marks our parts.
namespace cinch::model {

Keys sliding_keys();
void read_sliding(Settings& settings, const ModelSettings& model, const Sizing& sizing, Scaling& scaling);

// Sets the initial scale, the groups and the factors of a tensor that has its shape.
void apply_sliding(const Scaling& scaling, Role role, const BranchShape& branch, Parameter& parameter);

}  // namespace cinch::model
