#pragma once

#include <cstdint>

// Totals since the module was loaded: the synchronize and query calls that found queued work to run, the device and
// pinned allocations, and the kernel launches.
extern "C" [[gnu::visibility("default")]] void cinch_emulated_counts(int64_t* host_waits, int64_t* allocations,
                                                                     int64_t* launches);
// Likewise, the queries of cuBLASLt's heuristic.
extern "C" [[gnu::visibility("default")]] int64_t cinch_emulated_heuristics();

namespace cinch::emulator {

struct Counts {
  int64_t host_waits = 0;
  int64_t allocations = 0;
  int64_t launches = 0;
  int64_t heuristics = 0;
};

inline Counts counts;

}  // namespace cinch::emulator
