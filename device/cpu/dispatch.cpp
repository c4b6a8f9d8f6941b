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

void combine_tokens(const Tensor& out, const Tensor& rows, const Tensor& slots, const Tensor& weights) {
  for_rows(out, slots.cols * out.cols, [&]<typename T>(T, int64_t t) HWY_ATTR {
    const int32_t* slot = row<int32_t>(slots, t);
    const float* weight = weights.size() == 0 ? nullptr : row(weights, t);
    for_lanes(out.cols, [=, first = row<T>(rows, 0), stride = rows.stride, choices = slots.cols, to = row<T>(out, t)](
                            auto d, int64_t i) HWY_ATTR {
      auto sum = hn::Zero(d);
      for (int64_t k = 0; k < choices; ++k) {
        sum = hn::MulAdd(load(d, first + slot[k] * stride + i), hn::Set(d, weight == nullptr ? 1 : weight[k]), sum);
      }
      store(sum, d, to + i);
    });
  });
}

void combine_backward_tokens(const Tensor& rows, const Tensor& dweights, const Tensor& dout, const Tensor& slots,
                             const Tensor& weights) {
  for_rows(dout, slots.cols * dout.cols, [&]<typename T>(T, int64_t t) HWY_ATTR {
    const T* gradient = row<T>(dout, t);
    for (int64_t k = 0; k < slots.cols; ++k) {
      T* values = row<T>(rows, row<int32_t>(slots, t)[k]);
      const float weight = row(weights, t)[k];
      row(dweights, t)[k] = sum_lanes(dout.cols, [=](auto d, int64_t i) HWY_ATTR {
        const auto dy = load(d, gradient + i);
        const auto term = load(d, values + i) * dy;
        store(dy * hn::Set(d, weight), d, values + i);
        return term;
      });
    }
  });
}

}  // namespace cinch::device::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cinch::device::cpu {

HWY_EXPORT(combine_tokens);
HWY_EXPORT(combine_backward_tokens);

void CpuStream::dispatch(Tensor rows, Tensor x, Tensor slots) {
  check_slots(rows, x, slots);
  parallel_for(x.rows, slots.cols * x.cols, [&](int64_t t) {
    for (int64_t k = 0; k < slots.cols; ++k) {
      std::copy_n(row_bytes(x, t), x.cols * size_of(x.dtype), row_bytes(rows, row<int32_t>(slots, t)[k]));
    }
  });
}

void CpuStream::combine(Tensor out, Tensor rows, Tensor slots, Tensor weights) {
  check_slots(rows, out, slots);
  ensure(weights.size() == 0 || weights.same_shape(slots), "every assignment has a weight, or none has");
  HWY_DYNAMIC_DISPATCH(combine_tokens)(out, rows, slots, weights);
}

void CpuStream::combine_backward(Tensor rows, Tensor dweights, Tensor dout, Tensor slots, Tensor weights) {
  check_slots(rows, dout, slots);
  ensure(weights.same_shape(slots) && dweights.same_shape(slots), "every assignment has a weight and its gradient");
  HWY_DYNAMIC_DISPATCH(combine_backward_tokens)(rows, dweights, dout, slots, weights);
}

}  // namespace cinch::device::cpu
#endif
