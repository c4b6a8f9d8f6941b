#pragma once

#include <cstdint>

namespace cinch::emulator {

// Totals since the module was loaded.
struct Counts {
  int64_t host_waits = 0;       // Synchronize and query calls that found queued work to run.
  int64_t allocations = 0;      // Of device and pinned memory.
  int64_t launches = 0;         // Of our own kernels.
  int64_t matmuls = 0;          // Calls of cuBLASLt.
  int64_t heuristics = 0;       // Queries of its heuristic.
  int64_t attentions = 0;       // Calls of cuDNN.
  int64_t grouped_matmuls = 0;  // Calls of CUTLASS.
};

inline Counts counts;

}  // namespace cinch::emulator

// For a program that loads the module.
extern "C" [[gnu::visibility("default")]] const cinch::emulator::Counts* cinch_emulated_counts();
