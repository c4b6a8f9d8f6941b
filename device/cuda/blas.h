#pragma once

#include <cublasLt.h>

#include <array>
#include <map>

#include "device/cuda/runtime.h"

namespace cinch::device::cuda {

// The same matmul at `count` places, so many values apart in each tensor. A step of zero repeats an input.
struct StridedBatch {
  int64_t count = 1;
  int64_t out_step = 0;
  int64_t a_step = 0;
  int64_t b_step = 0;
};

// Matmuls on one stream, by cuBLASLt: f32 sums with no TF32, and an f32 result from bf16 inputs where `out` is.
class Blas {
 public:
  explicit Blas(cudaStream_t stream);

  void multiply(const Matmul& op, const StridedBatch& batch = {});
  // For one group of a GroupedMatmul, whose count of token rows is new at every call. Counts of about the same size
  // share a plan's algorithm, so the plans stay few.
  void multiply_group(const Matmul& op);

 private:
  struct Plan {
    Owned<cublasLtMatmulDesc_t> operation;
    Owned<cublasLtMatrixLayout_t> first, second, out;
    cublasLtMatmulAlgo_t algorithm{};
  };

  bool split_ragged_edge(const Matmul& op);
  static Plan describe(const Matmul& op, const StridedBatch& batch);
  cublasLtMatmulAlgo_t choose_algorithm(const Plan& plan, const Matmul& op, const StridedBatch& batch);
  bool can_run(const Plan& plan);
  const Plan& plan(const Matmul& op, const StridedBatch& batch);
  void run(const Plan& plan, const Matmul& op);

  cudaStream_t stream_;
  Owned<cublasLtHandle_t> handle_;
  Memory workspace_;
  std::map<std::array<int64_t, 21>, Plan> plans_;
};

}  // namespace cinch::device::cuda
