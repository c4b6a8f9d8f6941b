#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <type_traits>

#include "device/backend.h"
#include "device/cuda/check.h"

// The CUDA runtime's objects, owned.
namespace cinch::device::cuda {

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, std::function<void(Handle)>>;
using OwnedStream = Owned<cudaStream_t>;
using Event = Owned<cudaEvent_t>;

// For what may wait for the whole device, or for other ranks, when it is released. After an error on one rank that wait
// need never end, and the error would not be reported. So while an exception unwinds, the handle is only dropped.
template <typename Handle, typename Release>
Owned<Handle> own(Handle handle, Release release) {
  return {handle, [release](Handle held) {
            if (std::uncaught_exceptions() == 0) release(held);
          }};
}

// Never the default stream, which waits for all others. An urgent one gets the next free multiprocessors.
OwnedStream make_stream(bool urgent);
Event make_event(bool timed = false);

// Its content is undefined. Allocating and freeing both wait for the whole device.
Memory allocate_device(int64_t bytes, const char* purpose);

// Hands out consecutive, aligned tensors. With a null start it only measures.
class Carver {
 public:
  explicit Carver(std::byte* start) : start_(start) {}

  Tensor take(int64_t rows, int64_t cols, DType dtype);
  int64_t used() const { return used_; }

 private:
  std::byte* start_;
  int64_t used_ = 0;
};

// Scratch that one op at a time uses. It only grows, and has its final size after the warm-up.
class Scratch {
 public:
  std::byte* bytes(int64_t count);
  // What lay_out(carver) takes. It is called twice: to measure, and then on the memory.
  template <typename LayOut>
  auto carve(const LayOut& lay_out) {
    Carver measure(nullptr);
    lay_out(measure);
    Carver carver(bytes(measure.used()));
    return lay_out(carver);
  }

 private:
  Memory memory_;
  int64_t size_ = 0;
};

}  // namespace cinch::device::cuda
