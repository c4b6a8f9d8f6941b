#pragma once

#include <omp.h>

#include <algorithm>
#include <cstdint>

#include "core/box.h"

namespace cinch::device::cpu {

// Waking a thread costs about as much as touching this many elements.
inline constexpr int64_t kElementsPerThread = 8192;

// Calls work(range) on even shares of `count` items, each `elements_per_item` large, on as many threads as pay.
template <typename Work>
void parallel_shares(int64_t count, int64_t elements_per_item, const Work& work) {
  if (count < 2 || count * elements_per_item < 2 * kElementsPerThread) return work(Range{0, count});
#pragma omp parallel
  work(shard(count, omp_get_num_threads(), omp_get_thread_num()));
}

}  // namespace cinch::device::cpu
