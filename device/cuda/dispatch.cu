// Rows on their way between token order and expert order. Threads own tokens, and no two tokens have a slot in common,
// so nothing is written twice. Memory bounds all three; their bytes are for bf16.
#include "device/cuda/kernels.h"
#include "device/cuda/pack.cuh"

namespace cinch::device::cuda {
namespace {

// rows[slots[t, k]] = x[t], a pack of x per thread.
//   moves   2TW + 2TKW + 4TK bytes
template <typename T>
__global__ void dispatch_kernel(View<T> rows, View<T> x, View<int32_t> slots) {
  const auto [t, c] = own_pack(x.cols);
  if (t >= x.rows) return;
  const Pack values = x.get(t, c);
  for (int k = 0; k < slots.cols; ++k) rows.put(slots.row(t)[k], c, values);
}

// out[t] = sum_k weights[t, k] * rows[slots[t, k]], a pack of out per thread. Null weights are ones.
//   moves   2TKW + 2TW + 8TK bytes
template <typename T>
__global__ void combine_kernel(View<T> out, View<T> rows, View<int32_t> slots, View<float> weights) {
  const auto [t, c] = own_pack(out.cols);
  if (t >= out.rows) return;
  Pack sum{};
  for (int k = 0; k < slots.cols; ++k) {
    const Pack values = rows.get(slots.row(t)[k], c);
    const float weight = weights.data == nullptr ? 1.0F : weights.row(t)[k];
    CINCH_EACH(i) sum[i] = fmaf(weight, values[i], sum[i]);
  }
  out.put(t, c, sum);
}

// dweights[t, k] = rows[slot] . dout[t], and then rows[slot] = weights[t, k] * dout[t]. One block per token.
//   moves   4TKW + 2TW + 12TK bytes: dout[t] stays in the cache between its K uses
template <typename T>
__global__ void combine_backward_kernel(View<T> rows, View<float> dweights, View<T> dout, View<int32_t> slots,
                                        View<float> weights) {
  const int64_t t = blockIdx.x;
  for (int k = 0; k < slots.cols; ++k) {
    const int64_t slot = slots.row(t)[k];
    const float weight = weights.row(t)[k];
    float dot = 0;
    CINCH_OWN_PACKS(c, dout.cols) {
      const Pack values = rows.get(slot, c);
      Pack d = dout.get(t, c);
      CINCH_EACH(i) {
        dot += values[i] * d[i];
        d[i] *= weight;
      }
      rows.put(slot, c, d);
    }
    dot = block_sum(dot);
    if (threadIdx.x == 0) dweights.row(t)[k] = dot;
  }
}

}  // namespace

void KernelStream::dispatch(Tensor rows, Tensor x, Tensor slots) {
  check_slots(rows, x, slots);
  with_type(x, [&]<typename T>(T) { launch(dispatch_kernel<T>, grid_of_packs(x), handle(), rows, x, slots); });
  record("dispatch", (slots.cols + 1) * x.bytes() + slots.bytes());
}

void KernelStream::combine(Tensor out, Tensor rows, Tensor slots, Tensor weights) {
  check_slots(rows, out, slots);
  ensure(weights.size() == 0 || weights.same_shape(slots), "every assignment has a weight, or none has");
  with_type(out, [&]<typename T>(T) {
    launch(combine_kernel<T>, grid_of_packs(out), handle(), out, rows, slots, weights.size() == 0 ? Tensor{} : weights);
  });
  record("combine", (slots.cols + 1) * out.bytes() + slots.bytes() + weights.bytes());
}

void KernelStream::combine_backward(Tensor rows, Tensor dweights, Tensor dout, Tensor slots, Tensor weights) {
  check_slots(rows, dout, slots);
  ensure(weights.same_shape(slots) && dweights.same_shape(slots), "every assignment has a weight and its gradient");
  with_type(dout, [&]<typename T>(T) {
    launch(combine_backward_kernel<T>, {dout.rows, threads_for(dout.cols)}, handle(), rows, dweights, dout, slots,
           weights);
  });
  record("combine backward", (2 * slots.cols + 1) * dout.bytes() + 3 * slots.bytes());
}

}  // namespace cinch::device::cuda
