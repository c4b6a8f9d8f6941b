#pragma once

#include <string>
#include <vector>

#include "device/cuda/runtime.h"

namespace cinch::device::cuda {

// Times a stream's ops with an event after each. An op's time therefore includes any wait before it.
class Profiler {
 public:
  explicit Profiler(cudaStream_t stream) : stream_(stream) {}

  bool is_on() const { return !events_.empty(); }
  void start() { add_event(); }
  // After the op was enqueued. It does nothing while the profiler is off.
  void record(const std::string& name, double bytes, double flops = 0);
  // Once the stream is idle. Ops of one name are summed.
  std::vector<OpProfile> finish();

 private:
  void add_event();

  cudaStream_t stream_;
  std::vector<Event> events_;
  std::vector<OpProfile> ops_;
};

}  // namespace cinch::device::cuda
