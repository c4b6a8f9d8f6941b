// Turns the counts of a grouped matmul into the table that CUTLASS reads, without the host.
#include "device/cuda/kernels.h"
#include "device/cuda/pack.cuh"

namespace cinch::device::cuda {
namespace {

// An operand, and where its groups' matrices are listed.
struct GroupedOperand {
  GroupedOperand(const Tensor& tensor, GroupMatrices listed)
      : data(tensor.data), stride(tensor.stride), row_bytes(tensor.stride * size_of(tensor.dtype)), table(listed) {
    ensure((reinterpret_cast<uintptr_t>(data) | row_bytes | tensor.cols * size_of(tensor.dtype)) % 16 == 0,
           "the rows of a grouped matmul start and end on 16 bytes");
  }

  __device__ void list(int64_t group, int64_t first_row) const {
    table.addresses[group] = data + first_row * row_bytes;
    table.strides[group] = stride;
  }

  std::byte* data;
  int64_t stride, row_bytes;
  GroupMatrices table;
};

struct Grouping {
  GroupedOperand a, token_side, stack;
  int64_t token_rows;   // In all.
  int64_t matrix_rows;  // Of one in the stack.
  GroupSize size;       // With a zero in the place of the group's token rows.
};

// A warm-up has arbitrary bits for counts, so they are cut off where the rows end. NaN counts as zero.
__device__ int64_t end_of_group(const View<float>& counts, int64_t group, int64_t first, int64_t token_rows) {
  int64_t end = first;
  for (int64_t r = 0; r < counts.rows; ++r) {
    const float count = counts.row(r)[group];
    end += count > 0 ? static_cast<int64_t>(fminf(count, 0x1p24F)) : 0;
  }
  return end < token_rows ? end : token_rows;
}

// A thread per group, which sums the counts before its own from the cache.
//   reads   counts [R, G] f32
//   writes  60 G bytes, so latency bounds it
__global__ void list_groups_kernel(GroupSize* sizes, Grouping op, View<float> counts) {
  const int64_t group = blockIdx.x * blockDim.x + threadIdx.x;
  if (group >= counts.cols) return;
  int64_t first = 0;
  for (int64_t lower = 0; lower < group; ++lower) first = end_of_group(counts, lower, first, op.token_rows);
  const auto rows = static_cast<int32_t>(end_of_group(counts, group, first, op.token_rows) - first);
  const GroupSize size{op.size.m == 0 ? rows : op.size.m, op.size.n, op.size.k == 0 ? rows : op.size.k};
  sizes[group] = rows == 0 ? GroupSize{} : size;
  op.a.list(group, first);
  op.token_side.list(group, first);
  op.stack.list(group, group * op.matrix_rows);
}

}  // namespace

void list_groups(cudaStream_t stream, const GroupTable& table, const GroupedMatmul& op) {
  const auto& [out, a, b, to_stack, transpose_b, scale, accumulate] = op.matmul;
  const Tensor& stack = to_stack ? out : b;
  const Tensor& token_side = to_stack ? b : out;
  const int64_t groups = op.counts.cols;
  ensure(accumulate == to_stack && !(to_stack && transpose_b) && a.dtype == DType::BF16 && b.dtype == DType::BF16 &&
             out.dtype == (to_stack ? DType::F32 : DType::BF16),
         "a grouped matmul has one of its three forms");
  ensure(stack.rows == groups * (transpose_b ? token_side : a).cols &&
             stack.cols == (transpose_b ? a : token_side).cols && token_side.rows == a.rows,
         "the shapes of a grouped matmul agree");
  const auto a_cols = static_cast<int32_t>(a.cols);
  const Grouping grouping{{a, table.a},
                          {token_side, to_stack ? table.b : table.out},
                          {stack, to_stack ? table.out : table.b},
                          a.rows,
                          stack.rows / groups,
                          {to_stack ? a_cols : 0, static_cast<int32_t>(out.cols), to_stack ? 0 : a_cols}};
  launch(list_groups_kernel, {ceil_div(groups, kWarp), kWarp}, stream, table.sizes, grouping, op.counts);
}

}  // namespace cinch::device::cuda
