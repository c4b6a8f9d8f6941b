// The gradient norm and the optimizer steps, each one pass over its tensors.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "device/cpu/kernels.h"
#include "device/cpu/threads.h"
#include "device/update_factors.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/optimizer.cpp"
#include <hwy/foreach_target.h>  // NOLINT(bugprone-suspicious-include)

#include "device/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cinch::device::cpu::HWY_NAMESPACE {

float sum_squares_of(const float* x, int64_t count) {
  return sum_lanes(count, [=](auto d, int64_t i) HWY_ATTR {
    const auto value = hn::LoadU(d, x + i);
    return value * value;
  });
}

// Writes new weights, and their rounded copies if there are any.
struct Weights {
  Weights(const Update& update, int64_t first)
      : master(row(update.weight, 0) + first),
        copy(update.copy.data == nullptr ? nullptr : row<Bf16>(update.copy, 0) + first) {}

  template <typename Tag>
  HWY_INLINE void put(hn::Vec<Tag> values, Tag d, int64_t i) const {
    store(values, d, master + i);
    if (copy != nullptr) store(values, d, copy + i);
  }

  float* master;
  Bf16* copy;
};

void adamw_range(const AdamW& op, float scale, Range range) {
  const Weights weights(op.update, range.begin);
  float* mean = row(op.mean, 0) + range.begin;
  float* variance = row(op.variance, 0) + range.begin;
  const float* gradient = row(op.update.gradient, 0) + range.begin;
  const AdamWFactors f(op);
  for_lanes(range.size(), [=](auto d, int64_t i) HWY_ATTR {
    const auto g = hn::LoadU(d, gradient + i) * hn::Set(d, scale);
    auto m = hn::LoadU(d, mean + i);
    auto v = hn::LoadU(d, variance + i);
    m = hn::MulAdd(g - m, hn::Set(d, f.blend1), m);
    v = hn::MulAdd(hn::MulSub(g, g, v), hn::Set(d, f.blend2), v);
    const auto direction = m / hn::MulAdd(hn::Sqrt(v), hn::Set(d, f.unbias), hn::Set(d, f.eps));
    hn::StoreU(m, d, mean + i);
    hn::StoreU(v, d, variance + i);
    weights.put(
        hn::NegMulAdd(direction, hn::Set(d, f.step_size), hn::LoadU(d, weights.master + i) * hn::Set(d, f.keep)), d, i);
  });
}

void sgd_range(const Sgd& op, float scale, Range range) {
  const Weights weights(op.update, range.begin);
  float* velocity = op.velocity.data == nullptr ? nullptr : row(op.velocity, 0) + range.begin;
  const float* gradient = row(op.update.gradient, 0) + range.begin;
  const SgdFactors f(op);
  for_lanes(range.size(), [=](auto d, int64_t i) HWY_ATTR {
    const auto w = hn::LoadU(d, weights.master + i);
    auto g = hn::MulAdd(w, hn::Set(d, f.decay), hn::LoadU(d, gradient + i) * hn::Set(d, scale));
    if (velocity != nullptr) {
      const auto v = hn::MulAdd(hn::LoadU(d, velocity + i), hn::Set(d, f.momentum), g * hn::Set(d, f.undamped));
      hn::StoreU(v, d, velocity + i);
      g = f.nesterov ? hn::MulAdd(v, hn::Set(d, f.momentum), g) : v;
    }
    weights.put(hn::NegMulAdd(g, hn::Set(d, f.lr), w), d, i);
  });
}

void momentum_range(const Momentum& op, float scale, Range range) {
  float* momentum = row(op.update.weight, 0) + range.begin;
  float* gradient = row(op.update.gradient, 0) + range.begin;
  const MomentumFactors f(op);
  for_lanes(range.size(), [=](auto d, int64_t i) HWY_ATTR {
    const auto g = hn::LoadU(d, gradient + i) * hn::Set(d, scale * f.blend);
    const auto b = hn::MulAdd(hn::LoadU(d, momentum + i), hn::Set(d, f.keep), g);
    hn::StoreU(b, d, momentum + i);
    hn::StoreU(f.nesterov ? hn::MulAdd(b, hn::Set(d, f.keep), g) : b, d, gradient + i);
  });
}

}  // namespace cinch::device::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cinch::device::cpu {

HWY_EXPORT(sum_squares_of);
HWY_EXPORT(adamw_range);
HWY_EXPORT(sgd_range);
HWY_EXPORT(momentum_range);

void CpuStream::sum_values(Tensor sum, Tensor x) {
  ensure(x.is_packed(), "sum_values takes a packed tensor");
  *row(sum, 0) += static_cast<float>(std::accumulate(row(x, 0), row(x, 0) + x.size(), 0.0));
}

// Short runs are summed in f32 and the runs in f64, in an order that the number of threads does not change.
void CpuStream::sum_squares(Tensor sum, Tensor x) {
  constexpr int64_t kRun = 4096;
  ensure(x.is_packed(), "sum_squares takes a packed tensor");
  const int64_t runs = ceil_div(x.size(), kRun);
  float* sums = workspace_.floats(runs);
  parallel_for(runs, kRun, [&](int64_t run) {
    sums[run] = HWY_DYNAMIC_DISPATCH(sum_squares_of)(row(x, 0) + run * kRun, std::min(kRun, x.size() - run * kRun));
  });
  *row(sum, 0) += static_cast<float>(std::accumulate(sums, sums + runs, 0.0));
}

namespace {

// Calls step(clipping factor, range) on parts of the elements, unless the norm is not finite.
template <typename Step>
void update_clipped(const Update& update, const Step& step) {
  ensure(update.weight.is_packed() && update.gradient.is_packed() && update.copy.is_packed(),
         "an update takes packed tensors");
  const float norm = std::sqrt(*row(update.squared_norm, 0));
  if (!std::isfinite(norm)) return;
  const float scale = update.clip > 0 ? std::min(1.0F, static_cast<float>(update.clip) / (norm + kClipEpsilon)) : 1;
  parallel_ranges(update.weight.size(), 1, [&](Range range) { step(scale, range); });
}

}  // namespace

void CpuStream::adamw(const AdamW& op) {
  update_clipped(op.update, [&](float scale, Range range) { HWY_DYNAMIC_DISPATCH(adamw_range)(op, scale, range); });
}

void CpuStream::sgd(const Sgd& op) {
  update_clipped(op.update, [&](float scale, Range range) { HWY_DYNAMIC_DISPATCH(sgd_range)(op, scale, range); });
}

void CpuStream::momentum(const Momentum& op) {
  update_clipped(op.update, [&](float scale, Range range) { HWY_DYNAMIC_DISPATCH(momentum_range)(op, scale, range); });
}

}  // namespace cinch::device::cpu
#endif
