// The gradient norm and the optimizer steps, each one pass over a run of the flat buffers.
// An AdamW step moves 30 bytes per weight, the bf16 copy included.
#include "device/cuda/kernels.h"
#include "device/cuda/pack.cuh"
#include "device/muon.h"
#include "device/update_factors.h"

namespace cinch::device::cuda {
namespace {

Tensor flat(const Tensor& tensor) {
  ensure(tensor.is_packed(), "the optimizer takes packed tensors");
  return Tensor::packed(tensor.data, 1, tensor.size(), tensor.dtype);
}

__global__ void parts_kernel(float* parts, View<float> x, bool squared) {
  float sum = 0;
  const int64_t all_threads = int64_t{gridDim.x} * blockDim.x;
  for (int64_t c = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * kPack; c < x.cols; c += all_threads * kPack) {
    const Pack values = x.get(0, c);
    CINCH_EACH(i) sum += values[i] * (squared ? values[i] : 1);
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) parts[blockIdx.x] = sum;
}

__global__ void total_kernel(View<float> total, float* parts, int64_t count) {
  float sum = 0;
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x) sum += parts[i];
  sum = block_sum(sum);
  if (threadIdx.x == 0) total.data[0] += sum;
}

struct Step {
  explicit Step(const Update& update)
      : weight(flat(update.weight)),
        gradient(flat(update.gradient)),
        squared_norm(update.squared_norm),
        copy(flat(update.copy)),
        clip(static_cast<float>(update.clip)) {}

  // Calls change(column, weights, clipped gradients) for the thread's pack and stores the weights, unless the norm is
  // not finite.
  template <typename Change>
  __device__ void apply(Change change) const {
    const auto [r, c] = own_pack(weight.cols);
    const float norm = sqrtf(squared_norm.data[0]);
    if (r > 0 || !(norm < INFINITY)) return;
    const float scale = clip > 0 ? fminf(1, clip / (norm + kClipEpsilon)) : 1;
    Pack w = weight.get(0, c);
    Pack g = gradient.get(0, c);
    CINCH_EACH(i) g[i] *= scale;
    change(c, w, g);
    weight.put(0, c, w);
    if (copy.data != nullptr) copy.put(0, c, w);
  }

  View<float> weight, gradient, squared_norm;
  View<bf16> copy;
  float clip;
};

__global__ void adamw_kernel(Step step, View<float> mean, View<float> variance, AdamWFactors f) {
  step.apply([&](int64_t c, Pack& w, const Pack& g) {
    Pack m = mean.get(0, c);
    Pack v = variance.get(0, c);
    CINCH_EACH(i) {
      m[i] += (g[i] - m[i]) * f.blend1;
      v[i] += (g[i] * g[i] - v[i]) * f.blend2;
      w[i] = w[i] * f.keep - f.step_size * (m[i] / (sqrtf(v[i]) * f.unbias + f.eps));
    }
    mean.put(0, c, m);
    variance.put(0, c, v);
  });
}

__global__ void sgd_kernel(Step step, View<float> velocity, SgdFactors f) {
  step.apply([&](int64_t c, Pack& w, Pack g) {
    CINCH_EACH(i) g[i] += f.decay * w[i];
    if (velocity.data != nullptr) {
      Pack v = velocity.get(0, c);
      CINCH_EACH(i) {
        v[i] = f.momentum * v[i] + f.undamped * g[i];
        g[i] = f.nesterov ? g[i] + f.momentum * v[i] : v[i];
      }
      velocity.put(0, c, v);
    }
    CINCH_EACH(i) w[i] -= f.lr * g[i];
  });
}

__global__ void momentum_kernel(Step step, MomentumFactors f) {
  step.apply([&](int64_t c, Pack& b, Pack g) {
    CINCH_EACH(i) {
      b[i] = f.keep * b[i] + f.blend * g[i];
      g[i] = f.nesterov ? f.keep * b[i] + f.blend * g[i] : b[i];
    }
    step.gradient.put(0, c, g);
  });
}

template <typename T>
__global__ void normalize_kernel(View<T> to, View<float> from, View<float> squares, float least) {
  const auto [r, c] = own_pack(to.cols);
  if (r >= to.rows) return;
  const float scale = 1 / fmaxf(sqrtf(squares.data[0]), least);
  Pack x = from.get(r, c);
  CINCH_EACH(i) x[i] *= scale;
  to.put(r, c, x);
}

}  // namespace

void sum_up(cudaStream_t stream, Tensor sum, Tensor x, bool squared, float* parts) {
  Grid grid = grid_of_packs(flat(x));
  grid.blocks = std::min(grid.blocks, kSquareParts);
  launch(parts_kernel, grid, stream, parts, flat(x), squared);
  launch(total_kernel, {1, threads_for(grid.blocks)}, stream, sum, parts, grid.blocks);
}

void KernelStream::adamw(const AdamW& op) {
  launch(adamw_kernel, grid_of_packs(flat(op.mean)), handle(), Step(op.update), flat(op.mean), flat(op.variance),
         AdamWFactors(op));
  record("adamw", 7 * op.mean.bytes() + op.update.copy.bytes());
}

void KernelStream::sgd(const Sgd& op) {
  launch(sgd_kernel, grid_of_packs(flat(op.update.weight)), handle(), Step(op.update), flat(op.velocity),
         SgdFactors(op));
  record("sgd", 3 * op.update.weight.bytes() + 2 * op.velocity.bytes() + op.update.copy.bytes());
}

void KernelStream::momentum(const Momentum& op) {
  launch(momentum_kernel, grid_of_packs(flat(op.update.weight)), handle(), Step(op.update), MomentumFactors(op));
  record("muon: momentum", 4 * op.update.weight.bytes());
}

void normalize(cudaStream_t stream, Tensor to, Tensor from, Tensor squares) {
  with_type(to, [&]<typename T>(T) {
    launch(normalize_kernel<T>, grid_of_packs(to), stream, to, from, squares, muon::kLeastNorm);
  });
}

}  // namespace cinch::device::cuda
