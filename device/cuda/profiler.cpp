#include "device/cuda/profiler.h"

#include <algorithm>

namespace cinch::device::cuda {

void EventStopwatch::mark() {
  events_.push_back(make_event(true));
  check(cudaEventRecord(events_.back().get(), stream_), "timing");
}

// From each event to the next, since a float holds a long time too coarsely.
std::vector<Stopwatch::Instant> EventStopwatch::read() {
  check(cudaStreamSynchronize(stream_), "running the queued work");
  std::vector<Instant> instants(events_.size());
  for (size_t i = 1; i < events_.size(); ++i) {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, events_[i - 1].get(), events_[i].get()), "timing");
    instants[i].wall = instants[i].thread = instants[i - 1].wall + milliseconds / 1000.0;
  }
  return instants;
}

void Profiler::record(std::string_view name, int64_t bytes, int64_t flops) {
  if (!is_on()) return;
  stopwatch_.mark();
  ops_.push_back({.name = std::string(name), .flops = static_cast<double>(flops), .bytes = static_cast<double>(bytes)});
}

std::vector<OpProfile> Profiler::finish() {
  const std::vector<Stopwatch::Instant> instants = stopwatch_.read();
  std::vector<OpProfile> totals;
  for (size_t i = 0; i < ops_.size(); ++i) {
    auto total = std::ranges::find(totals, ops_[i].name, &OpProfile::name);
    if (total == totals.end()) total = totals.insert(total, {.name = ops_[i].name});
    total->calls += 1;
    total->seconds += instants[i + 1].wall - instants[i].wall;
    total->flops += ops_[i].flops;
    total->bytes += ops_[i].bytes;
  }
  stopwatch_.clear();
  ops_.clear();
  return totals;
}

}  // namespace cinch::device::cuda
