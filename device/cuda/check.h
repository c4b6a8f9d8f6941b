#pragma once

#include <cuda_runtime_api.h>

namespace cinch::device::cuda {

// Throws a RunError that names the action and CUDA's cause.
void check(cudaError_t status, const char* action);

}  // namespace cinch::device::cuda
