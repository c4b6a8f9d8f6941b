// RMSNorm, with the residual add before it fused in. A block takes a row, and a thread keeps to the same columns in
// both passes over it, so the second read comes from the cache and needs no barrier.
#include "device/cuda/kernels.h"
#include "device/cuda/pack.cuh"

namespace cinch::device::cuda {
namespace {

template <typename T>
struct Residual {
  View<T> addend;
  float scale;
};

// On each multiprocessor, in backward. That leaves a thread 64 registers.
constexpr int kResidentThreads = 1024;

struct Form {
  float boost;
  bool centered;
};

// `stream` is x, widened to cover the addend. T is the type of activations, X that of the stream, and Y one of the two.
template <typename T, typename X, typename Y>
__global__ void norm_kernel(View<Y> y, View<T> normed, View<float> rstds, View<X> stream, View<Y> norm_weight,
                            float eps, Residual<T> residual, Form form) {
  const int64_t r = blockIdx.x;
  float squares = 0;
  float mean = 0;
  CINCH_OWN_PACKS(c, stream.cols) {
    const bool adds = c < residual.addend.cols;
    const Stored<T> addend = adds ? residual.addend.fetch(r, c) : Stored<T>{};
    Pack x = stream.get(r, c);
    if (adds) {
      CINCH_EACH(i) x[i] = rounded<X>(fmaf(residual.scale, addend[i], x[i]));
      stream.put(r, c, x);
    }
    CINCH_EACH(i) squares += c + i < y.cols ? x[i] * x[i] : 0.0F;
    CINCH_EACH(i) mean += form.centered && c + i < y.cols ? x[i] : 0.0F;
  }
  if (form.centered) {
    mean = block_sum(mean) / static_cast<float>(y.cols);
    squares = 0;
    CINCH_OWN_PACKS(c, y.cols) {
      const Pack x = stream.get(r, c);
      CINCH_EACH(i) squares += c + i < y.cols ? (x[i] - mean) * (x[i] - mean) : 0.0F;
    }
  }
  squares = block_sum(squares);
  // Squares that overflow would norm the row to zero, and hide a diverged run behind a finite loss.
  const float rstd = squares < INFINITY ? form.boost * rsqrtf(squares / static_cast<float>(y.cols) + eps) : NAN;
  if (threadIdx.x == 0) rstds.data[r] = rstd;
  CINCH_OWN_PACKS(c, y.cols) {
    const Stored<Y> g = norm_weight.fetch(0, c);
    Pack x = stream.get(r, c);
    CINCH_EACH(i) x[i] = rounded<Y>((x[i] - mean) * rstd);
    normed.put(r, c, x);
    CINCH_EACH(i) x[i] *= g[i];
    y.put(r, c, x);
  }
}

// dx = rstd * (g - normed * mean(g * normed) / boost^2), where g = dy * norm_weight, less its mean if centered.
// Block b takes every gridDim.x-th row, and leaves their part of the norm weight's gradient in row b of `parts`,
// summing in shared memory if a row fits there.
template <typename T, typename X, typename Y>
__global__ void __launch_bounds__(kMaxThreads, kResidentThreads / kMaxThreads)
    norm_backward_kernel(View<X> dx, View<Y> dy, View<T> normed, View<float> rstds, View<Y> norm_weight,
                         View<float> parts, Form form) {
  const int64_t width = dy.cols;
  const bool in_place = static_cast<void*>(dx.data) == dy.data;
  float* sums = width <= kMaxSharedFloats ? dynamic_shared() : parts.row(blockIdx.x);
  CINCH_OWN_PACKS(c, width) store(sums + c, width - c, Pack{});
  for (int64_t r = blockIdx.x; r < dy.rows; r += gridDim.x) {
    const float rstd = rstds.data[r];
    float along = 0;
    float shift = 0;
    CINCH_OWN_PACKS(c, width) {
      const Stored<Y> d = dy.fetch(r, c);
      const Stored<T> n = normed.fetch(r, c);
      const Stored<Y> g = norm_weight.fetch(0, c);
      Pack sum = load(sums + c, width - c);
      CINCH_EACH(i) {
        sum[i] += d[i] * n[i];
        along += d[i] * n[i] * g[i];
        shift += d[i] * g[i];
      }
      store(sums + c, width - c, sum);
    }
    const float mean = block_sum(along) / (static_cast<float>(width) * form.boost * form.boost);
    shift = form.centered ? block_sum(shift) / static_cast<float>(width) : 0.0F;
    CINCH_OWN_PACKS(c, width) {
      const Stored<Y> d = dy.fetch(r, c);
      const Stored<T> n = normed.fetch(r, c);
      const Stored<Y> g = norm_weight.fetch(0, c);
      Pack result = in_place ? Pack{} : dx.get(r, c);
      Pack y;
      CINCH_EACH(i) {
        result[i] += (d[i] * g[i] - shift - n[i] * mean) * rstd;
        y[i] = n[i] * g[i];
      }
      dx.put(r, c, result);
      if (!in_place) dy.put(r, c, y);
    }
  }
  CINCH_OWN_PACKS(c, width) parts.put(blockIdx.x, c, load(sums + c, width - c));
}

// total [1, W] += the rows of parts. A block takes one pack of columns, and its threads share out the rows.
__global__ void sum_rows_kernel(View<float> total, View<float> parts) {
  const int64_t c = int64_t{blockIdx.x} * kPack;
  Pack sum = threadIdx.x == 0 ? total.get(0, c) : Pack{};
  for (int64_t r = threadIdx.x; r < parts.rows; r += blockDim.x) {
    const Pack part = parts.get(r, c);
    CINCH_EACH(i) sum[i] += part[i];
  }
  CINCH_EACH(i) sum[i] = block_sum(sum[i]);
  if (threadIdx.x == 0) total.put(0, c, sum);
}

}  // namespace

void KernelStream::rms_norm(const NormForward& op) {
  ensure(op.addend.data == nullptr || op.updated.data == op.x.data, "a fused add updates the normed stream");
  const Tensor& widest = op.updated.cols > op.x.cols ? op.updated : op.x;
  with_types(op.normed, op.x, [&]<typename T, typename X>(T, X) {
    const auto start = [&](auto kernel) {
      launch(kernel, {op.x.rows, threads_for(widest.cols)}, handle(), op.y, op.normed, op.rstd, widest, op.norm_weight,
             op.eps, Residual<T>{op.addend, op.scale}, Form{op.boost, op.centered});
    };
    op.y.dtype == op.x.dtype ? start(norm_kernel<T, X, X>) : start(norm_kernel<T, X, T>);
  });
  record("add and norm", op.x.bytes() + op.normed.bytes() + op.y.bytes() + op.updated.bytes() + op.addend.bytes());
}

void KernelStream::rms_norm_backward(const NormBackward& op) {
  const int64_t width = op.dy.cols;
  // A block takes a strip of rows. Enough strips to fill the GPU, and few enough that their sums are a small part of
  // the traffic.
  const int64_t resident_blocks = multiprocessors() * (kResidentThreads / threads_for(width));
  const Tensor parts = scratch(std::min(ceil_div(op.dy.rows, 4), resident_blocks), width, DType::F32);
  const auto start = [&](auto kernel) {
    launch(kernel, {parts.rows, threads_for(width), width <= kMaxSharedFloats ? width : 0}, handle(), op.dx, op.dy,
           op.normed, op.rstd, op.norm_weight, parts, Form{op.boost, op.centered});
  };
  with_types(op.normed, op.dx, [&]<typename T, typename X>(T, X) {
    op.dy.dtype == op.dx.dtype ? start(norm_backward_kernel<T, X, X>) : start(norm_backward_kernel<T, X, T>);
  });
  launch(sum_rows_kernel,
         {ceil_div(width, kPack), std::min<int64_t>(kMaxThreads, round_up(ceil_div(parts.rows, 4), kWarp))}, handle(),
         op.dnorm_weight, parts);
  record("norm backward", op.normed.bytes() + 2 * (op.dx.bytes() + (op.dx.data == op.dy.data ? 0 : op.dy.bytes())));
}

}  // namespace cinch::device::cuda
