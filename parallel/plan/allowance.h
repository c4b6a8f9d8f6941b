#pragma once

#include <cstdint>
#include <vector>

#include "parallel/plan/plan.h"

// What a GPU needs beside the plan's tensors, on the rank that needs most. On CPUs it is nothing.
namespace cinch::parallel {

// So much of a GPU's free memory is left out of a machine's `memory`.
inline constexpr int64_t kHeldBack = int64_t{2} << 30;

// The libraries' and kernels' workspace, and NCCL's buffers.
int64_t allowance(const Plan& plan);
// The last alone, as NCCL 2.28 would size them on NVLink.
int64_t nccl_allowance(const Plan& plan);

// The most that each rank's tensors may take, by the plan's machine.
std::vector<int64_t> room_for_tensors(const Plan& plan);

}  // namespace cinch::parallel
