#pragma once

#include "model/scaling/scaling.h"

// Depth-muP and CompleteP (Dey et al., arXiv 2505.01618, Table 1), which differ in one exponent.
// docs/reference/parametrizations.md has the table, and marks our parts.
namespace cinch::model {

void read_depth_mup(Settings& settings, const ModelSettings& model, const Sizing& sizing, Scaling& scaling);

// Scales a tensor that has its shape, its role and the initial scale of `standard`.
void apply_depth_mup(const Scaling& scaling, const BranchShape& branch, Parameter& parameter);

}  // namespace cinch::model
