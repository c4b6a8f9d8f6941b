// Runs the ops of device/rows on a GPU, where a team is a block.
#include "device/cuda/kernels.h"
#include "device/cuda/pack.cuh"
#include "device/residual.h"

#define CINCH_ROW __device__ __forceinline__

namespace cinch::device::cuda {
namespace {

CINCH_ROW Pack splat(float value) {
  Pack pack;
  CINCH_EACH(i) pack[i] = value;
  return pack;
}

CINCH_ROW Pack operator+(Pack a, const Pack& b) {
  CINCH_EACH(i) a[i] += b[i];
  return a;
}

CINCH_ROW Pack operator*(Pack a, const Pack& b) {
  CINCH_EACH(i) a[i] *= b[i];
  return a;
}

CINCH_ROW Pack operator-(Pack a, const Pack& b) {
  CINCH_EACH(i) a[i] -= b[i];
  return a;
}

CINCH_ROW Pack operator/(Pack a, const Pack& b) {
  CINCH_EACH(i) a[i] /= b[i];
  return a;
}

CINCH_ROW Pack exp_of(Pack x) {
  CINCH_EACH(i) x[i] = expf(x[i]);
  return x;
}

CINCH_ROW Pack if_negative(Pack x, const Pack& then, const Pack& otherwise) {
  CINCH_EACH(i) x[i] = x[i] < 0 ? then[i] : otherwise[i];
  return x;
}

struct Team {
  float* notes;
  float* sums;

  static CINCH_ROW int lane() { return threadIdx.x; }
  static CINCH_ROW int lanes() { return blockDim.x; }
  static CINCH_ROW void meet() { __syncthreads(); }
  static CINCH_ROW float sum(float value) { return block_sum(value); }
  static CINCH_ROW float sum(const Pack& pack) {
    float own = 0;
    CINCH_EACH(i) own += pack[i];
    return block_sum(own);
  }
  // The first sixteen lanes hold an entry each.
  static constexpr int kSide = 1;
  template <bool kByRows, typename Combine>
  static CINCH_ROW float along_line(float value, Combine combine) {
    constexpr int kNeighbour = kByRows ? 1 : kStreams;
    value = combine(value, __shfl_xor_sync(0xffffU, value, kNeighbour));
    return combine(value, __shfl_xor_sync(0xffffU, value, 2 * kNeighbour));
  }
  // Here they are ordered by sequence, head and position.
  static CINCH_ROW float& log_sum(const Attention& op, int64_t token, int64_t head) {
    const int64_t length = op.heads.sequence;
    return reinterpret_cast<float*>(
        op.log_sums.data)[(token / length * op.log_sums.cols + head) * length + token % length];
  }
};

#include "device/rows/row-inl.h"

// Block b takes every gridDim.x-th item, and leaves their sums in row b of `parts`.
template <typename T, typename Op>
__global__ void __launch_bounds__(kMaxThreads, 1) items_kernel(const Op op, int64_t items, View<float> parts) {
  const Team team{dynamic_shared(), parts.cols > 0 ? parts.row(blockIdx.x) : nullptr};
  CINCH_OWN_PACKS(c, parts.cols) parts.put(blockIdx.x, c, splat(0));
  for (int64_t item = blockIdx.x; item < items; item += gridDim.x) {
    team.meet();
    step<T>(op, team, item);
  }
}

template <typename T, typename Op>
__global__ void conclude_kernel(const Op op, View<float> parts) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index >= parts.cols) return;
  float total = 0;
  for (int64_t r = 0; r < parts.rows; ++r) total += parts.row(r)[index];
  conclude<T>(op, index, total);
}

}  // namespace

void KernelStream::residual(const ResidualOp& op) {
  const Spread spread = spread_of(op);
  const int64_t items = spread.rows.rows;
  const int64_t strips = std::min(ceil_div(items, 2), 8 * multiprocessors());
  const Tensor parts = spread.sums > 0 ? scratch(strips, spread.sums, DType::F32) : Tensor{};
  const Grid grid{spread.sums > 0 ? strips : items, threads_for(spread.rows.cols), spread.notes};
  std::visit(
      [&]<typename Op>(const Op& one) {
        with_type(spread.rows, [&]<typename T>(T) {
          launch(items_kernel<T, Op>, grid, handle(), one, items, parts);
          launch(conclude_kernel<T, Op>, {ceil_div(spread.sums, kWarp), kWarp}, handle(), one, parts);
        });
      },
      op.op);
  record(spread.name, spread.bytes);
}

}  // namespace cinch::device::cuda
