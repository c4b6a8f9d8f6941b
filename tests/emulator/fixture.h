#pragma once

#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

namespace cinch::emulator {

// Two streams, and memory that lasts as long as the test.
class DeviceTest : public testing::Test {
 protected:
  DeviceTest() {
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    cudaStreamCreateWithFlags(&other_stream, cudaStreamNonBlocking);
  }

  ~DeviceTest() override {
    cudaStreamDestroy(stream);
    cudaStreamDestroy(other_stream);
    for (void* memory : device_) cudaFree(memory);
    for (void* memory : pinned_) cudaFreeHost(memory);
  }

  template <typename T = float>
  T* on_device(size_t count) {
    cudaMalloc(&device_.emplace_back(), count * sizeof(T));
    return static_cast<T*>(device_.back());
  }

  template <typename T = float>
  T* pinned(size_t count) {
    cudaMallocHost(&pinned_.emplace_back(), count * sizeof(T));
    return static_cast<T*>(pinned_.back());
  }

  template <typename T = float>
  T* upload(const std::vector<T>& values) {
    T* staged = pinned<T>(values.size());
    T* memory = on_device<T>(values.size());
    std::copy(values.begin(), values.end(), staged);
    cudaMemcpyAsync(memory, staged, values.size() * sizeof(T), cudaMemcpyHostToDevice, stream);
    cudaStreamSynchronize(stream);
    return memory;
  }

  // Waits for `stream` only.
  template <typename T>
  std::vector<T> download(const T* memory, size_t count) {
    cudaStreamSynchronize(stream);
    T* staged = pinned<T>(count);
    cudaMemcpyAsync(staged, memory, count * sizeof(T), cudaMemcpyDeviceToHost, stream);
    cudaStreamSynchronize(stream);
    return {staged, staged + count};
  }

  cudaStream_t stream = nullptr;
  cudaStream_t other_stream = nullptr;

 private:
  std::vector<void*> device_;
  std::vector<void*> pinned_;
};

using Floats = std::vector<float>;

}  // namespace cinch::emulator
