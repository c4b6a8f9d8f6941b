#include "device/cuda/profiler.h"

#include <algorithm>

namespace cinch::device::cuda {

void Profiler::add_event() {
  events_.push_back(make_event(true));
  check(cudaEventRecord(events_.back().get(), stream_), "profiling");
}

void Profiler::record(const std::string& name, double bytes, double flops) {
  if (!is_on()) return;
  add_event();
  ops_.push_back({.name = name, .flops = flops, .bytes = bytes});
}

std::vector<OpProfile> Profiler::finish() {
  std::vector<OpProfile> totals;
  for (size_t i = 0; i < ops_.size(); ++i) {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, events_[i].get(), events_[i + 1].get()), "profiling");
    auto total =
        std::find_if(totals.begin(), totals.end(), [&](const OpProfile& op) { return op.name == ops_[i].name; });
    if (total == totals.end()) total = totals.insert(total, {.name = ops_[i].name});
    total->calls += 1;
    total->seconds += milliseconds / 1000.0;
    total->flops += ops_[i].flops;
    total->bytes += ops_[i].bytes;
  }
  events_.clear();
  ops_.clear();
  return totals;
}

}  // namespace cinch::device::cuda
