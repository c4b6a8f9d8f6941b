#include "device/cuda/runtime.h"

#include "core/text.h"

namespace cinch::device::cuda {

void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) throw RunError("CUDA failed in {}: {}", action, cudaGetErrorString(status));
}

OwnedStream make_stream(bool urgent) {
  int least = 0;
  int greatest = 0;
  check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "creating a stream");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, urgent ? greatest : least), "creating a stream");
  return own(stream, cudaStreamDestroy);
}

Event make_event(bool timed) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, timed ? cudaEventDefault : cudaEventDisableTiming), "creating an event");
  return {event, cudaEventDestroy};
}

Memory allocate_device(int64_t bytes, const char* purpose) {
  if (bytes == 0) return nullptr;
  void* data = nullptr;
  const cudaError_t status = cudaMalloc(&data, bytes);
  if (status != cudaSuccess) {
    cudaGetLastError();  // Clears it, or the next launch would be blamed.
    throw RunError("cannot allocate {} on the GPU for {}: {}; try train.recompute=full or a lower train.micro_batch",
                   as_bytes(bytes), purpose, cudaGetErrorString(status));
  }
  return own(static_cast<std::byte*>(data), cudaFree);
}

std::byte* Scratch::bytes(int64_t count) {
  if (count > size_) {
    memory_.reset();
    size_ = 0;
    memory_ = allocate_device(count, "the kernels' scratch");
    size_ = count;
  }
  return memory_.get();
}

Tensor Carver::take(int64_t rows, int64_t cols, DType dtype) {
  const Tensor tensor{start_ == nullptr ? nullptr : start_ + used_, rows, cols, round_up(cols, 8), dtype};
  used_ += round_up(rows * tensor.stride * size_of(dtype), kAlignment);
  return tensor;
}

}  // namespace cinch::device::cuda
