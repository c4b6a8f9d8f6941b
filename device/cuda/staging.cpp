#include "device/cuda/staging.h"

#include <algorithm>
#include <cstring>

namespace cinch::device::cuda {
namespace {

constexpr int64_t kSlotBytes = 4 << 20;

// Rows of bytes on the device, which are packed on the host.
struct Chunk {
  std::byte* device;
  int64_t pitch, width, rows;
  int64_t host_offset;
};

// Calls copy(piece) for pieces that fit a slot: as many whole rows as do, or else parts of one.
template <typename Copy>
void for_each_chunk(const Tensor& tensor, const Copy& copy) {
  if (tensor.size() == 0) return;
  const int64_t rows = tensor.is_packed() ? 1 : tensor.rows;
  const int64_t width = tensor.bytes() / rows;
  const int64_t pitch = tensor.stride * size_of(tensor.dtype);
  const int64_t together = std::max<int64_t>(1, kSlotBytes / width);
  for (int64_t row = 0; row < rows; row += together) {
    for (int64_t done = 0; done < width; done += kSlotBytes) {
      const int64_t part = std::min(kSlotBytes, width - done);
      const int64_t count = std::min(together, rows - row);
      copy(Chunk{tensor.data + row * pitch + done, count > 1 ? pitch : part, part, count, row * width + done});
    }
  }
}

}  // namespace

Staging::Staging(cudaStream_t stream) : stream_(stream) {
  for (Slot& slot : slots_) {
    void* memory = nullptr;
    check(cudaMallocHost(&memory, kSlotBytes), "allocating pinned memory");
    slot = {own(static_cast<std::byte*>(memory), cudaFreeHost), make_event()};
  }
}

Staging::Slot& Staging::next_slot() {
  Slot& slot = slots_.at(used_++ % slots_.size());
  check(cudaEventSynchronize(slot.read.get()), "waiting for a copy");
  return slot;
}

void Staging::upload(const Tensor& to, const std::byte* from) {
  for_each_chunk(to, [&](const Chunk& chunk) {
    const Slot& slot = next_slot();
    std::memcpy(slot.memory.get(), from + chunk.host_offset, chunk.rows * chunk.width);
    check(cudaMemcpy2DAsync(chunk.device, chunk.pitch, slot.memory.get(), chunk.width, chunk.width, chunk.rows,
                            cudaMemcpyHostToDevice, stream_),
          "copying to the GPU");
    check(cudaEventRecord(slot.read.get(), stream_), "copying to the GPU");
  });
}

void Staging::download(std::byte* to, const Tensor& from) {
  // The stream orders this after any upload from the same slot.
  std::byte* pinned = slots_.front().memory.get();
  for_each_chunk(from, [&](const Chunk& chunk) {
    check(cudaMemcpy2DAsync(pinned, chunk.width, chunk.device, chunk.pitch, chunk.width, chunk.rows,
                            cudaMemcpyDeviceToHost, stream_),
          "copying from the GPU");
    check(cudaStreamSynchronize(stream_), "running the queued work");
    std::memcpy(to + chunk.host_offset, pinned, chunk.rows * chunk.width);
  });
}

}  // namespace cinch::device::cuda
