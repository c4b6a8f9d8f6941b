#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "device/cuda/check.h"

// The only two places that need nvcc's syntax. A host compiler must be given its own `start_kernel` and
// `dynamic_shared`, which is how the tests run these kernels' source on a CPU.
namespace cinch::device::cuda {

#ifdef __CUDACC__
template <typename... Args>
void start_kernel(void (*kernel)(Args...), dim3 blocks, dim3 threads, size_t shared_bytes, cudaStream_t stream,
                  Args... args) {
  kernel<<<blocks, threads, shared_bytes, stream>>>(args...);
}

__device__ inline float* dynamic_shared() {
  extern __shared__ __align__(16) float memory[];
  return memory;
}
#endif

struct Grid {
  int64_t blocks = 1;
  int64_t threads = 32;  // Whole warps.
  int64_t shared_floats = 0;
  int64_t blocks_y = 1;
};

inline constexpr int64_t kMaxSharedFloats = 11 * 1024;  // With the static part, within the 48 KiB that need no opt-in.

template <typename... Args>
void launch(void (*kernel)(Args...), const Grid& grid, cudaStream_t stream, std::type_identity_t<Args>... args) {
  if (grid.blocks == 0) return;
  start_kernel(kernel, dim3(grid.blocks, grid.blocks_y), dim3(grid.threads), grid.shared_floats * sizeof(float), stream,
               args...);
  check(cudaGetLastError(), "launching a kernel");
}

}  // namespace cinch::device::cuda
