#pragma once

#include "device/cuda/blas.h"

namespace cinch::device::cuda {

// Attention from batched matmuls and our own softmax, a tile of queries at a time. It takes any type, head size and
// grouping, and keeps its log-sums as cuDNN does, so that either may follow the other.
class TiledAttention {
 public:
  TiledAttention(cudaStream_t stream, Blas& blas, Scratch& scratch) : stream_(stream), blas_(blas), scratch_(scratch) {}

  void forward(const Attention& op);
  void backward(const Attention& op, const Tensor& dqkv, const Tensor& dout);

 private:
  cudaStream_t stream_;
  Blas& blas_;
  Scratch& scratch_;
};

}  // namespace cinch::device::cuda
