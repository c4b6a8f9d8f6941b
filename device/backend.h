#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/error.h"
#include "device/stream.h"

namespace cinch::device {

// Device memory, released when dropped. It must not outlive its back end.
using Memory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// The time that one kind of op took, with the least work that it needs.
struct OpProfile {
  std::string name;
  int64_t calls = 0;
  double seconds = 0;
  double flops = 0;
  double bytes = 0;
};

struct DeviceInfo {
  std::string name;
  std::string address;  // Tells a machine's devices apart. Empty for its CPUs.
  std::optional<int64_t> free_bytes;
  std::string libraries;
  std::vector<std::string> slow_paths;  // Those that ops have taken so far, and why.
};

// Notes when the stream reaches the points that are marked in it.
class Stopwatch {
 public:
  // Seconds since the first mark.
  struct Instant {
    double wall = 0;
    double thread = 0;  // The calling thread's CPU time. On a GPU it is the wall time too.
  };

  virtual ~Stopwatch() = default;

  virtual void mark() = 0;
  // Waits for the stream.
  virtual std::vector<Instant> read() = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  // Zeroed memory on a kAlignment boundary. Called a few times before step 1; `purpose` names it in an error.
  Memory allocate(int64_t bytes, const char* purpose) {
    allocated_bytes_ += bytes;
    return take_memory(bytes, purpose);
  }
  // The sum over all those calls.
  int64_t allocated_bytes() const { return allocated_bytes_; }
  virtual Stream& stream() = 0;
  // The most memory that this rank has held on the device.
  virtual int64_t peak_bytes() const = 0;
  virtual DeviceInfo info() const = 0;
  // It must not outlive the back end.
  virtual std::unique_ptr<Stopwatch> make_stopwatch() = 0;

  // With false, a GPU multiplies for one expert at a time with cuBLASLt, rather than for all at once with CUTLASS. It
  // may change only between steps, and a warm-up must follow.
  virtual void allow_grouped_kernel(bool /*allowed*/) {}

  // Times the ops between the two calls. The CPU back end, which a sampling profiler serves better, reports none.
  virtual void start_profile() {}
  virtual std::vector<OpProfile> finish_profile() { return {}; }

 private:
  virtual Memory take_memory(int64_t bytes, const char* purpose) = 0;

  int64_t allocated_bytes_ = 0;
};

}  // namespace cinch::device
