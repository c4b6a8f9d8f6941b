#pragma once

#include <cstdint>
#include <vector>

#include "parallel/plan/program.h"

// Muon's iteration needs whole matrices. Each has one worker among the ranks of its pipeline rank, in any replica that
// holds it. The worker gathers it from its owners, iterates, and returns it, all in the place of the gradients.
namespace cinch::parallel {

// The ranks that share out a pipeline rank's matrices, or those of its experts on one expert-parallel rank.
distributed::Group muon_team(const Layout& layout, int pipeline_rank, bool of_experts, int expert_rank);

// The rank's share of its teams' rounds. All members of a team take the same memory for them.
void add_muon_rounds(const Plan& plan, int rank, const Shares& shares, Program& program);

int64_t count_hidden_matrices(const Plan& plan);
// Per rank and step.
std::vector<double> muon_flops(const Plan& plan);

}  // namespace cinch::parallel
