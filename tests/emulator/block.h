#pragma once

#include <vector_types.h>

#include <functional>
#include <span>

inline uint3 threadIdx;
inline uint3 blockIdx;
inline dim3 blockDim;
inline dim3 gridDim;

// Runs the threads of one block as fibers. Each warp goes all the way to its next barrier before another one starts,
// so that a missing barrier changes the result.
namespace cinch::emulator {

inline constexpr int kWarpSize = 32;
inline constexpr int kMaxThreads = 1024;

// Calls `kernel` for each thread of blockDim, with threadIdx set. `warps` lists all warps in the order to run them.
void run_block(const std::function<void()>& kernel, std::span<const int> warps, bool lanes_descend);

// For the running thread. The source line tells one barrier or shuffle from another.
void barrier(const char* file, int line);
float shuffle_xor(unsigned mask, float value, int lane_mask, const char* file, int line);

}  // namespace cinch::emulator
