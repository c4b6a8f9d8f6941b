#pragma once

#include <string_view>
#include <vector>

#include "device/cuda/runtime.h"

namespace cinch::device::cuda {

class EventStopwatch final : public Stopwatch {
 public:
  explicit EventStopwatch(cudaStream_t stream) : stream_(stream) {}

  void mark() override;
  std::vector<Instant> read() override;
  bool empty() const { return events_.empty(); }
  void clear() { events_.clear(); }

 private:
  cudaStream_t stream_;
  std::vector<Event> events_;
};

// Times a stream's ops with an event after each. An op's time therefore includes any wait before it.
class Profiler {
 public:
  explicit Profiler(cudaStream_t stream) : stopwatch_(stream) {}

  bool is_on() const { return !stopwatch_.empty(); }
  void start() { stopwatch_.mark(); }
  // After the op was enqueued. It does nothing while the profiler is off.
  void record(std::string_view name, int64_t bytes, int64_t flops = 0);
  // Waits for the stream. Ops of one name are summed.
  std::vector<OpProfile> finish();

 private:
  EventStopwatch stopwatch_;
  std::vector<OpProfile> ops_;
};

}  // namespace cinch::device::cuda
