#pragma once

#include "device/cuda/attention.h"
#include "device/cuda/blas.h"
#include "device/cuda/grouped.h"
#include "device/cuda/profiler.h"
#include "device/cuda/staging.h"

namespace cinch::device::cuda {

// Enqueues each op on one CUDA stream, and tells the profiler the least that it must move and compute.
class CudaStream final : public Stream {
 public:
  CudaStream(int multiprocessors, bool deterministic);

  cudaStream_t handle() const { return stream_.get(); }
  Profiler& profiler() { return profiler_; }
  const AttentionPaths& attention() const { return attention_; }

  void upload(Tensor to, const void* from) override;
  void download(void* to, Tensor from) override;
  void finish() override;
  void zero(Tensor x) override;
  void copy(Tensor to, Tensor from, float scale) override;
  void add(Tensor to, Tensor from, float scale) override;
  void matmul(const Matmul& op) override;
  void embed(const Embedding& op) override;
  void embed_backward(const Embedding& op) override;
  void rms_norm(const NormForward& op) override;
  void rms_norm_backward(const NormBackward& op) override;
  void apply_norm_weight(Tensor y, Tensor normed, Tensor norm_weight) override;
  void residual(const ResidualOp& op) override;
  void rope(const Rope& op) override;
  void attend(const Attention& op) override;
  void attend_backward(const Attention& op, Tensor dqkv, Tensor dout) override;
  void swiglu(Tensor hidden, Tensor gate_up) override;
  void swiglu_backward(Tensor gate_up, Tensor dhidden) override;
  void route(const Routing& op) override;
  void router_statistics(Tensor sums, const Routing& op, Tensor balance) override;
  void route_backward(const Routing& op, Tensor balance, Tensor dlogits, Tensor dweights,
                      float router_loss_scale) override;
  void dispatch(Tensor rows, Tensor x, Tensor slots) override;
  void combine(Tensor out, Tensor rows, Tensor slots, Tensor weights) override;
  void combine_backward(Tensor rows, Tensor dweights, Tensor dout, Tensor slots, Tensor weights) override;
  void grouped_matmul(const GroupedMatmul& op) override;
  void cross_entropy_statistics(const CrossEntropy& op) override;
  void cross_entropy(const CrossEntropy& op, Tensor losses, float scale) override;
  void sum_squares(Tensor sum, Tensor x) override;
  void adamw(const AdamW& op) override;
  void sgd(const Sgd& op) override;
  void momentum(const Momentum& op) override;
  void orthogonalize(const Orthogonalization& op) override;

 private:
  Tensor scratch(int64_t rows, int64_t cols, DType dtype);
  float* square_parts();
  void record(const char* name, int64_t bytes, int64_t flops = 0);
  void record_attention(const Attention& op, bool backward, bool by_cudnn);

  int multiprocessors_;
  OwnedStream stream_;
  Scratch scratch_;
  Staging staging_;
  Blas blas_;
  GroupedMatmuls grouped_;
  AttentionPaths attention_;
  Profiler profiler_;
};

}  // namespace cinch::device::cuda
