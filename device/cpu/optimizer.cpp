// The gradient norm and the optimizer steps, each one pass over its tensors.
#include <cmath>
#include <numeric>

#include "device/cpu/kernels.h"
#include "device/cpu/threads.h"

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

void adamw_range(const AdamW& op, Range range) {
  float* weight = row(op.weight, 0) + range.begin;
  float* mean = row(op.mean, 0) + range.begin;
  float* variance = row(op.variance, 0) + range.begin;
  const float* gradient = row(op.gradient, 0) + range.begin;
  const auto scale = static_cast<float>(op.gradient_scale);
  const auto keep = static_cast<float>(1 - op.rate * op.decay);
  const auto blend1 = static_cast<float>(1 - op.beta1);
  const auto blend2 = static_cast<float>(1 - op.beta2);
  const auto step_size = static_cast<float>(op.rate / (1 - std::pow(op.beta1, op.step)));
  const auto unbias = static_cast<float>(1 / std::sqrt(1 - std::pow(op.beta2, op.step)));
  const auto eps = static_cast<float>(op.eps);
  for_lanes(range.size(), [=](auto d, int64_t i) HWY_ATTR {
    const auto g = hn::LoadU(d, gradient + i) * hn::Set(d, scale);
    auto m = hn::LoadU(d, mean + i);
    auto v = hn::LoadU(d, variance + i);
    m = hn::MulAdd(g - m, hn::Set(d, blend1), m);
    v = hn::MulAdd(hn::MulSub(g, g, v), hn::Set(d, blend2), v);
    const auto direction = m / hn::MulAdd(hn::Sqrt(v), hn::Set(d, unbias), hn::Set(d, eps));
    hn::StoreU(m, d, mean + i);
    hn::StoreU(v, d, variance + i);
    hn::StoreU(hn::NegMulAdd(direction, hn::Set(d, step_size), hn::LoadU(d, weight + i) * hn::Set(d, keep)), d,
               weight + i);
  });
}

void sgd_range(const Sgd& op, Range range) {
  float* weight = row(op.weight, 0) + range.begin;
  float* velocity = op.velocity.data == nullptr ? nullptr : row(op.velocity, 0) + range.begin;
  const float* gradient = row(op.gradient, 0) + range.begin;
  const auto scale = static_cast<float>(op.gradient_scale);
  const auto decay = static_cast<float>(op.decay);
  const auto rate = static_cast<float>(op.rate);
  const auto momentum = static_cast<float>(op.momentum);
  const auto undamped = static_cast<float>(1 - op.dampening);
  const bool nesterov = op.nesterov;
  for_lanes(range.size(), [=](auto d, int64_t i) HWY_ATTR {
    const auto w = hn::LoadU(d, weight + i);
    auto g = hn::MulAdd(w, hn::Set(d, decay), hn::LoadU(d, gradient + i) * hn::Set(d, scale));
    if (velocity != nullptr) {
      const auto v = hn::MulAdd(hn::LoadU(d, velocity + i), hn::Set(d, momentum), g * hn::Set(d, undamped));
      hn::StoreU(v, d, velocity + i);
      g = nesterov ? hn::MulAdd(v, hn::Set(d, momentum), g) : v;
    }
    hn::StoreU(hn::NegMulAdd(g, hn::Set(d, rate), w), d, weight + i);
  });
}

}  // namespace cinch::device::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cinch::device::cpu {

HWY_EXPORT(sum_squares_of);
HWY_EXPORT(adamw_range);
HWY_EXPORT(sgd_range);

// Short runs are summed in f32 and the runs in f64, in an order that the number of threads does not change.
void sum_squares(Tensor sum, Tensor x, Workspace& workspace) {
  constexpr int64_t kRun = 4096;
  ensure(x.is_packed(), "sum_squares takes a packed tensor");
  const int64_t runs = ceil_div(x.size(), kRun);
  float* sums = workspace.floats(runs);
  parallel_shares(runs, kRun, [&](Range mine) {
    for (int64_t run = mine.begin; run < mine.end; ++run) {
      sums[run] = HWY_DYNAMIC_DISPATCH(sum_squares_of)(row(x, 0) + run * kRun, std::min(kRun, x.size() - run * kRun));
    }
  });
  *row(sum, 0) = static_cast<float>(std::accumulate(sums, sums + runs, 0.0));
}

void adamw(const AdamW& op) {
  ensure(op.weight.is_packed() && op.gradient.is_packed(), "the optimizer takes packed tensors");
  parallel_shares(op.weight.size(), 1, [&](Range range) { HWY_DYNAMIC_DISPATCH(adamw_range)(op, range); });
}

void sgd(const Sgd& op) {
  ensure(op.weight.is_packed() && op.gradient.is_packed(), "the optimizer takes packed tensors");
  parallel_shares(op.weight.size(), 1, [&](Range range) { HWY_DYNAMIC_DISPATCH(sgd_range)(op, range); });
}

}  // namespace cinch::device::cpu
#endif
