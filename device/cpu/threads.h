#pragma once

#include <omp.h>

#include <cstdint>
#include <exception>

#include "core/box.h"

namespace cinch::device::cpu {

// Waking a thread costs about as much as touching this many elements.
inline constexpr int64_t kElementsPerThread = 8192;

// Calls work(range) on even parts of `count` items, each `elements_per_item` large, on as many threads as pay.
template <typename Work>
void parallel_ranges(int64_t count, int64_t elements_per_item, const Work& work) {
  if (count < 2 || count * elements_per_item < 2 * kElementsPerThread) return work(Range{0, count});
#pragma omp parallel
  work(shard(count, omp_get_num_threads(), omp_get_thread_num()));
}

// Likewise work(index), for each item.
template <typename Work>
void parallel_for(int64_t count, int64_t elements_per_item, const Work& work) {
  parallel_ranges(count, elements_per_item, [&](Range range) {
    for (int64_t index = range.begin; index < range.end; ++index) work(index);
  });
}

// Calls work(index) for `count` items, each on the next free thread. An exception may not leave a parallel region, so
// one is thrown again after it.
template <typename Work>
void parallel_items(int64_t count, const Work& work) {
  std::exception_ptr failure;
#pragma omp parallel for schedule(dynamic)
  for (int64_t index = 0; index < count; ++index) {
    try {
      work(index);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure != nullptr) std::rethrow_exception(failure);
}

}  // namespace cinch::device::cpu
