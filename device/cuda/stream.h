#pragma once

#include <vector>

#include "device/cuda/attention.h"
#include "device/cuda/blas.h"
#include "device/cuda/kernels.h"
#include "device/cuda/profiler.h"
#include "device/cuda/staging.h"

namespace cinch::device::cuda {

// Enqueues each op on one CUDA stream, and tells the profiler the least that it must move and compute.
class CudaStream final : public KernelStream {
 public:
  CudaStream(const cudaDeviceProp& properties, bool deterministic);

  cudaStream_t handle() const override { return stream_.get(); }
  Profiler& profiler() { return profiler_; }
  const AttentionPaths& attention() const { return attention_; }
  void allow_grouped_kernel(bool allowed);
  // Null unless a grouped matmul in bf16 has taken that path since the call above.
  const char* why_per_expert() const { return why_per_expert_; }

  void upload(Tensor to, const void* from) override;
  void download(void* to, Tensor from) override;
  void finish() override;
  void zero(Tensor x) override;
  void copy(Tensor to, Tensor from, float scale) override;
  void add(Tensor to, Tensor from, float scale) override;
  void matmul(const Matmul& op) override;
  void attend(const Attention& op) override;
  void attend_backward(const Attention& op, Tensor dqkv, Tensor dout) override;
  bool takes_device_counts(DType dtype) const override;
  void grouped_matmul(const GroupedMatmul& op) override;
  void sum_values(Tensor sum, Tensor x) override;
  void sum_squares(Tensor sum, Tensor x) override;
  void orthogonalize(const Orthogonalization& op) override;

 private:
  // A further stream for the experts' matmuls. Each has its own workspace, so the bits still repeat.
  struct Lane {
    OwnedStream stream = make_stream(false);
    Event event = make_event();
    Blas blas{stream.get()};
  };

  int64_t multiprocessors() const override { return multiprocessors_; }
  Tensor scratch(int64_t rows, int64_t cols, DType dtype) override;
  void record(const char* name, int64_t bytes) override { profiler_.record(name, bytes); }
  float* square_parts();
  void record_attention(const Attention& op, bool backward, bool by_cudnn);
  void multiply_all_groups(const GroupedMatmul& op);
  void multiply_each_group(const GroupedMatmul& op);

  int multiprocessors_;
  OwnedStream stream_;
  Scratch scratch_;
  Staging staging_;
  Blas blas_;
  std::vector<Lane> lanes_;
  GroupedKernel grouped_kernel_;
  bool allows_grouped_kernel_ = true;
  const char* why_per_expert_ = nullptr;
  AttentionPaths attention_;
  Profiler profiler_;
};

}  // namespace cinch::device::cuda
