#pragma once

#include <cuda_runtime_api.h>

#include <functional>

namespace cinch::emulator {

// Part of every launch. The first for a kernel may wait for the whole device.
void load_kernel(const void* kernel);

// Checks a launch and enqueues it. `kernel` identifies the function that `body` calls with the launch's arguments.
// CINCH_EMULATED_ORDER (ascending, descending or shuffled) fixes the order of blocks and warps, which otherwise varies
// from launch to launch, in the same way in every run.
void enqueue_kernel(const void* kernel, dim3 blocks, dim3 threads, size_t shared_bytes, cudaStream_t stream,
                    std::function<void()> body);

// Refuses an address that only the host can use.
void check_kernel_argument(const void* address);

// Of the running block.
inline float* dynamic_shared_memory = nullptr;

}  // namespace cinch::emulator
