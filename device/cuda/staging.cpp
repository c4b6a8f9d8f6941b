#include "device/cuda/staging.h"

#include <algorithm>
#include <cstring>

namespace cinch::device::cuda {
namespace {

constexpr int64_t kSlotBytes = 4 << 20;

// Calls copy(device address, offset in the packed host data, bytes) for contiguous pieces that fit a slot.
template <typename Copy>
void for_each_piece(const Tensor& tensor, const Copy& copy) {
  const int64_t runs = tensor.is_packed() ? 1 : tensor.rows;
  const int64_t run_bytes = tensor.bytes() / runs;
  for (int64_t run = 0; run < runs; ++run) {
    for (int64_t done = 0; done < run_bytes; done += kSlotBytes) {
      copy(tensor.data + run * tensor.stride * size_of(tensor.dtype) + done, run * run_bytes + done,
           std::min(kSlotBytes, run_bytes - done));
    }
  }
}

}  // namespace

Staging::Staging(cudaStream_t stream) : stream_(stream) {
  for (Slot& slot : slots_) {
    void* memory = nullptr;
    check(cudaMallocHost(&memory, kSlotBytes), "allocating pinned memory");
    slot = {{static_cast<std::byte*>(memory), cudaFreeHost}, make_event()};
  }
}

Staging::Slot& Staging::next_slot() {
  Slot& slot = slots_.at(used_++ % slots_.size());
  check(cudaEventSynchronize(slot.read.get()), "waiting for a copy");
  return slot;
}

void Staging::upload(const Tensor& to, const std::byte* from) {
  for_each_piece(to, [&](std::byte* device, int64_t offset, int64_t bytes) {
    const Slot& slot = next_slot();
    std::memcpy(slot.memory.get(), from + offset, bytes);
    check(cudaMemcpyAsync(device, slot.memory.get(), bytes, cudaMemcpyHostToDevice, stream_), "copying to the GPU");
    check(cudaEventRecord(slot.read.get(), stream_), "copying to the GPU");
  });
}

void Staging::download(std::byte* to, const Tensor& from) {
  // The stream orders this after any upload from the same slot.
  std::byte* pinned = slots_.front().memory.get();
  for_each_piece(from, [&](const std::byte* device, int64_t offset, int64_t bytes) {
    check(cudaMemcpyAsync(pinned, device, bytes, cudaMemcpyDeviceToHost, stream_), "copying from the GPU");
    check(cudaStreamSynchronize(stream_), "running the queued work");
    std::memcpy(to + offset, pinned, bytes);
  });
}

}  // namespace cinch::device::cuda
