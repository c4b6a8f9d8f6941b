#pragma once

// Included ahead of a .cu file, this lets the host compiler build it. It holds all the CUDA that kernels may use.

// These come first, so that their own uses of the names below keep their meaning.
#include <cuda_bf16.h>
#include <cuda_runtime_api.h>

#include <cmath>
#include <concepts>
#include <type_traits>

#include "tests/emulator/block.h"
#include "tests/emulator/launch.h"

#undef __global__
#undef __device__
#undef __host__
#undef __forceinline__
#undef __launch_bounds__
#undef __shared__
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // Blocks run one at a time. `__restrict__` is the host compiler's own.

#define __syncthreads() ::cinch::emulator::barrier(__FILE__, __LINE__)
#define __shfl_xor_sync(mask, value, lane_mask) \
  ::cinch::emulator::shuffle_xor_float(mask, value, lane_mask, __FILE__, __LINE__)

// Macros, because glibc declares these names too.
#define __expf(x) ::expf(x)
#define __fdividef(x, y) ((x) / (y))
#define __logf(x) ::logf(x)
#define rsqrtf(x) (1.0F / ::sqrtf(x))

namespace cinch::emulator {

// Any other type would be converted in silence.
float shuffle_xor_float(unsigned mask, std::same_as<float> auto value, int lane_mask, const char* file, int line) {
  return shuffle_xor(mask, value, lane_mask, file, line);
}

}  // namespace cinch::emulator

namespace cinch::device::cuda {

template <typename... Args>
void start_kernel(void (*kernel)(Args...), dim3 blocks, dim3 threads, size_t shared_bytes, cudaStream_t stream,
                  Args... args) {
  static_assert((std::is_trivially_copyable_v<Args> && ...), "a launch copies its arguments' bytes");
  static_assert((sizeof(Args) + ... + 0) <= 4096, "a launch takes 4 KiB of arguments");
  [[maybe_unused]] const auto check_argument = []<typename Arg>([[maybe_unused]] const Arg& argument) {
    if constexpr (std::is_pointer_v<Arg>) emulator::check_kernel_argument(argument);
  };
  (check_argument(args), ...);
  emulator::enqueue_kernel(reinterpret_cast<const void*>(kernel), blocks, threads, shared_bytes, stream,
                           [=] { kernel(args...); });
}

inline float* dynamic_shared() { return emulator::dynamic_shared_memory; }

}  // namespace cinch::device::cuda
