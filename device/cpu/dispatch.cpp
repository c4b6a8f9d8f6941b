// Rows on their way between token order and expert order. Threads share out the tokens: no two have a slot in common.
#include <algorithm>

#include "device/cpu/kernels.h"
#include "device/cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/dispatch.cpp"
#include <hwy/foreach_target.h>  // NOLINT(bugprone-suspicious-include)

#include "device/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cinch::device::cpu::HWY_NAMESPACE {

void combine_tokens(const Tensor& out, const Tensor& rows, const Tensor& slots, const Tensor& weights, Range tokens) {
  for (int64_t t = tokens.begin; t < tokens.end; ++t) {
    float* sum = row(out, t);
    for (int64_t k = 0; k < slots.cols; ++k) {
      const float* from = row(rows, row<int32_t>(slots, t)[k]);
      const float weight = weights.size() == 0 ? 1 : row(weights, t)[k];
      for_lanes(out.cols, [=](auto d, int64_t i) HWY_ATTR {
        const auto before = k == 0 ? hn::Zero(d) : hn::LoadU(d, sum + i);
        hn::StoreU(hn::MulAdd(hn::LoadU(d, from + i), hn::Set(d, weight), before), d, sum + i);
      });
    }
  }
}

void combine_backward_tokens(const Tensor& rows, const Tensor& dweights, const Tensor& dout, const Tensor& slots,
                             const Tensor& weights, Range tokens) {
  for (int64_t t = tokens.begin; t < tokens.end; ++t) {
    const float* gradient = row(dout, t);
    for (int64_t k = 0; k < slots.cols; ++k) {
      float* values = row(rows, row<int32_t>(slots, t)[k]);
      const float weight = row(weights, t)[k];
      row(dweights, t)[k] = sum_lanes(dout.cols, [=](auto d, int64_t i) HWY_ATTR {
        const auto dy = hn::LoadU(d, gradient + i);
        const auto term = hn::LoadU(d, values + i) * dy;
        hn::StoreU(dy * hn::Set(d, weight), d, values + i);
        return term;
      });
    }
  }
}

}  // namespace cinch::device::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cinch::device::cpu {

HWY_EXPORT(combine_tokens);
HWY_EXPORT(combine_backward_tokens);

void dispatch(Tensor rows, Tensor x, Tensor slots) {
  check_slots(rows, x, slots);
  parallel_shares(x.rows, slots.cols * x.cols, [&](Range tokens) {
    for (int64_t t = tokens.begin; t < tokens.end; ++t) {
      for (int64_t k = 0; k < slots.cols; ++k) std::copy_n(row(x, t), x.cols, row(rows, row<int32_t>(slots, t)[k]));
    }
  });
}

void combine(Tensor out, Tensor rows, Tensor slots, Tensor weights) {
  check_slots(rows, out, slots);
  ensure(weights.size() == 0 || weights.same_shape(slots), "every assignment has a weight, or none has");
  parallel_shares(out.rows, slots.cols * out.cols, [&](Range tokens) {
    HWY_DYNAMIC_DISPATCH(combine_tokens)(out, rows, slots, weights, tokens);
  });
}

void combine_backward(Tensor rows, Tensor dweights, Tensor dout, Tensor slots, Tensor weights) {
  check_slots(rows, dout, slots);
  ensure(weights.same_shape(slots) && dweights.same_shape(slots), "every assignment has a weight and its gradient");
  parallel_shares(dout.rows, slots.cols * dout.cols, [&](Range tokens) {
    HWY_DYNAMIC_DISPATCH(combine_backward_tokens)(rows, dweights, dout, slots, weights, tokens);
  });
}

}  // namespace cinch::device::cpu
#endif
