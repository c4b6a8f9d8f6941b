#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

// CUTLASS's grouped matmul, behind an interface narrow enough to keep its headers in one source file. The groups' sizes
// and addresses lie on the device, where CUTLASS checks none of the rules below.
namespace cinch::device::cuda {

// Each group has out [M, N], from row-major bf16 matrices, summed in f32 in a fixed order.
enum class GroupedForm {
  Forward,         // bf16 out = scale * a [M, K] * b [N, K]^T
  InputGradient,   // bf16 out = scale * a [M, K] * b [K, N]
  WeightGradient,  // f32 out += scale * a [K, M]^T * b [K, N]
};

// A group without work must have no tile of output: with K = 0 alone, the kernels read past their inputs or write
// accumulators that they never set.
struct GroupSize {
  int32_t m, n, k;
};

// A matrix for each group. Its address, and the bytes of its rows and of its stride, are multiples of 16.
struct GroupMatrices {
  void** addresses = nullptr;
  int64_t* strides = nullptr;  // In values.
};

// Arrays on the device, with an entry for each group.
struct GroupTable {
  GroupSize* sizes = nullptr;
  GroupMatrices out, a, b;
};

// For up to five TMA descriptors of 128 bytes on each multiprocessor.
inline constexpr size_t kGroupedWorkspaceBytes = 256 << 10;

struct GroupedGemm {
  GroupedForm form = GroupedForm::Forward;
  int groups = 0;
  GroupTable table;
  float scale = 1;
  void* workspace = nullptr;  // On a 256-byte boundary.
  int multiprocessors = 0;
};

// Enqueues one kernel.
using GroupedKernel = void (*)(const GroupedGemm& gemm, cudaStream_t stream);

// For a compute capability such as 90. Null if the build has none for it.
GroupedKernel grouped_kernel_for(int sm);

// Those that it chooses from.
template <int kSm>
void run_cutlass(const GroupedGemm& gemm, cudaStream_t stream);

}  // namespace cinch::device::cuda
