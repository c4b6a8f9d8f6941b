#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "parallel/plan/plan.h"

namespace cinch::parallel {

// Per rank: its weights, gradients, activations, tables and tokens, and `optimizer_states` f32 tensors for each block
// that it owns. Empty for a mixture of experts, whose activations are not planned.
std::vector<int64_t> rank_bytes(const Plan& plan, int64_t optimizer_states);

// The widths as a picture, with the parameters, the stages and their balance.
std::string plan_text(const Plan& plan, const std::vector<int64_t>& rank_bytes);
std::string plan_json(const Plan& plan, const std::vector<int64_t>& rank_bytes, const std::string& device);

}  // namespace cinch::parallel
