// Kernels that read and write each value once, a pack per thread, so memory bounds them.
#include "device/cuda/kernels.h"
#include "device/cuda/pack.cuh"

namespace cinch::device::cuda {
namespace {

template <typename To, typename From>
__global__ void copy_kernel(View<To> to, View<From> from, float scale, bool accumulate) {
  const auto [r, c] = own_pack(to.cols);
  if (r >= to.rows) return;
  const Stored<From> x = from.fetch(r, c);
  Pack y = accumulate ? to.get(r, c) : Pack{};
  CINCH_EACH(i) y[i] = fmaf(scale, x[i], y[i]);
  to.put(r, c, y);
}

template <typename T>
__global__ void norm_weight_kernel(View<T> y, View<T> normed, View<T> norm_weight) {
  const auto [r, c] = own_pack(y.cols);
  if (r >= y.rows) return;
  const Stored<T> g = norm_weight.fetch(0, c);
  Pack x = normed.get(r, c);
  CINCH_EACH(i) x[i] *= g[i];
  y.put(r, c, x);
}

__device__ float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

template <typename T>
__global__ void swiglu_kernel(View<T> hidden, View<T> gate, View<T> up) {
  const auto [r, c] = own_pack(hidden.cols);
  if (r >= hidden.rows) return;
  const Stored<T> g = gate.fetch(r, c);
  Pack u = up.get(r, c);
  CINCH_EACH(i) u[i] *= g[i] * sigmoid(g[i]);
  hidden.put(r, c, u);
}

template <typename T>
__global__ void swiglu_backward_kernel(View<T> hidden, View<T> gate, View<T> up) {
  const auto [r, c] = own_pack(hidden.cols);
  if (r >= hidden.rows) return;
  const Stored<T> g = gate.fetch(r, c);
  const Stored<T> u = up.fetch(r, c);
  const Stored<T> dh = hidden.fetch(r, c);
  Pack dg, du, h;
  CINCH_EACH(i) {
    const float s = sigmoid(g[i]);
    const float silu = g[i] * s;
    h[i] = u[i] * silu;
    dg[i] = dh[i] * u[i] * (s + silu * (1 - s));
    du[i] = dh[i] * silu;
  }
  gate.put(r, c, dg);
  up.put(r, c, du);
  hidden.put(r, c, h);
}

template <typename T, typename S>
__global__ void embed_kernel(View<S> stream, View<T> table, View<int32_t> tokens, int64_t first_row, float scale) {
  const auto [r, c] = own_pack(stream.cols);
  if (r >= stream.rows) return;
  const int64_t entry = tokens.data[r] - first_row;
  Pack x = entry >= 0 && entry < table.rows ? table.get(entry, c) : Pack{};
  CINCH_EACH(i) x[i] *= scale;
  stream.put(r, c, x);
}

// One block per token. The first occurrence of an id sums all of them in order, so no two blocks write one row.
template <typename T>
__global__ void embed_backward_kernel(View<T> stream, View<float> table, View<int32_t> tokens, int64_t first_row,
                                      float scale) {
  const int own = static_cast<int>(blockIdx.x);
  const int32_t id = tokens.data[own];
  const int64_t entry = id - first_row;
  if (entry < 0 || entry >= table.rows) return;
  float earlier = 0;
  for (int t = static_cast<int>(threadIdx.x); t < own; t += static_cast<int>(blockDim.x)) {
    earlier += tokens.data[t] == id ? 1.0F : 0.0F;
  }
  if (block_sum(earlier) > 0) return;
  CINCH_OWN_PACKS(c, stream.cols) {
    Pack sum = table.get(entry, c);
    for (int t = own; t < stream.rows; ++t) {
      if (tokens.data[t] != id) continue;
      const Pack dy = stream.get(t, c);
      CINCH_EACH(i) sum[i] = fmaf(scale, dy[i], sum[i]);
    }
    table.put(entry, c, sum);
  }
}

void launch_swiglu(cudaStream_t stream, Tensor hidden, Tensor gate_up, bool backward) {
  const Range gate{0, hidden.cols};
  with_type(hidden, [&]<typename T>(T) {
    launch(backward ? swiglu_backward_kernel<T> : swiglu_kernel<T>, grid_of_packs(hidden), stream, hidden,
           gate_up.col_range(gate), gate_up.col_range(gate.shifted(hidden.cols)));
  });
}

}  // namespace

void scaled_copy(cudaStream_t stream, Tensor to, Tensor from, float scale, bool accumulate) {
  ensure(to.same_shape(from), "the shapes of a copy agree");
  with_type(to, [&]<typename To>(To) {
    with_type(from, [&]<typename From>(From) {
      launch(copy_kernel<To, From>, grid_of_packs(to), stream, to, from, scale, accumulate);
    });
  });
}

void KernelStream::apply_norm_weight(Tensor y, Tensor normed, Tensor norm_weight) {
  with_type(y,
            [&]<typename T>(T) { launch(norm_weight_kernel<T>, grid_of_packs(y), handle(), y, normed, norm_weight); });
  record("gain", 2 * y.bytes());
}

void KernelStream::swiglu(Tensor hidden, Tensor gate_up) {
  launch_swiglu(handle(), hidden, gate_up, false);
  record("swiglu", 3 * hidden.bytes());
}

void KernelStream::swiglu_backward(Tensor gate_up, Tensor dhidden) {
  launch_swiglu(handle(), dhidden, gate_up, true);
  record("swiglu backward", 6 * dhidden.bytes());
}

void KernelStream::embed(const Embedding& op) {
  with_types(op.table, op.stream, [&]<typename T, typename S>(T, S) {
    launch(embed_kernel<T, S>, grid_of_packs(op.stream), handle(), op.stream, op.table, op.tokens, op.first_row,
           op.scale);
  });
  record("embedding", 2 * op.stream.bytes());
}

void KernelStream::embed_backward(const Embedding& op) {
  // The search for equal ids is quadratic in the tokens of a launch.
  constexpr int64_t kTokensPerLaunch = 1024;
  for (int64_t first = 0; first < op.stream.rows; first += kTokensPerLaunch) {
    const Range rows{first, std::min(first + kTokensPerLaunch, op.stream.rows)};
    with_type(op.stream, [&]<typename T>(T) {
      launch(embed_backward_kernel<T>, {rows.size(), threads_for(op.stream.cols)}, handle(), op.stream.row_range(rows),
             op.table, op.tokens.row_range(rows), op.first_row, op.scale);
    });
  }
  record("embedding backward", op.stream.bytes() + 2 * kF32Bytes * op.stream.size());
}

}  // namespace cinch::device::cuda
