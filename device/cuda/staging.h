#pragma once

#include <array>

#include "device/cuda/runtime.h"

namespace cinch::device::cuda {

// Copies between host and device through a ring of pinned buffers. An upload that fits the ring never waits.
class Staging {
 public:
  explicit Staging(cudaStream_t stream);

  void upload(const Tensor& to, const std::byte* from);
  void download(std::byte* to, const Tensor& from);

 private:
  struct Slot {
    Owned<std::byte*> memory;
    Event read;  // Passed once the device no longer needs the memory.
  };

  Slot& next_slot();

  cudaStream_t stream_;
  std::array<Slot, 8> slots_;
  size_t used_ = 0;
};

}  // namespace cinch::device::cuda
