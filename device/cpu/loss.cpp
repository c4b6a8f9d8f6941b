// Cross-entropy. The first step leaves exp(logit - largest) in place, so each logit costs one exponential.
#include <algorithm>
#include <cmath>

#include "device/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/loss.cpp"
#include <hwy/foreach_target.h>  // NOLINT(bugprone-suspicious-include)

#include "device/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cinch::device::cpu::HWY_NAMESPACE {

void statistics_rows(const CrossEntropy& op) {
  const int64_t count = op.logits.cols;
  for_rows(op.logits, count, [&]<typename T>(T, int64_t r) HWY_ATTR {
    T* logits = row<T>(op.logits, r);
    Vector lanes = hn::Set(kWide, widen(logits[0]));
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) lanes = hn::Max(lanes, load(kWide, logits + i));
    float largest = hn::GetLane(hn::MaxOfLanes(kWide, lanes));
    for (; i < count; ++i) largest = std::max(largest, widen(logits[i]));

    std::fill_n(row(op.statistics, r), op.statistics.cols, 0.0F);
    float* statistics = row(op.statistics, r) + kLossStatistics * op.tensor_rank;
    const int64_t target = *row<int32_t>(op.targets, r) - op.first_row;
    statistics[0] = largest;
    statistics[2] = Range{0, count}.contains(target) ? widen(logits[target]) : 0.0F;
    statistics[1] = sum_lanes(count, [=](auto d, int64_t at) HWY_ATTR {
      const auto weight = fast_exp(d, load(d, logits + at) - hn::Set(d, largest));
      store(weight, d, logits + at);
      return weight;
    });
  });
}

void loss_rows(const CrossEntropy& op, const Tensor& losses, float scale) {
  for_rows(op.logits, op.logits.cols, [&]<typename T>(T, int64_t r) HWY_ATTR {
    if (*row<int32_t>(op.targets, r) == kMasked) {
      *row(losses, r) = 0;
      std::fill_n(row<T>(op.logits, r), op.logits.cols, T{});
      return;
    }
    const float* statistics = row(op.statistics, r);
    double largest = statistics[0];
    for (int64_t at = 0; at < op.statistics.cols; at += kLossStatistics) {
      largest = std::max<double>(largest, statistics[at]);
    }
    double sum = 0;
    double target_logit = 0;
    for (int64_t at = 0; at < op.statistics.cols; at += kLossStatistics) {
      sum += statistics[at + 1] * std::exp(statistics[at] - largest);
      target_logit += statistics[at + 2];
    }
    const double log_sum = largest + std::log(sum);
    *row(losses, r) = static_cast<float>(log_sum - target_logit);

    const auto factor = static_cast<float>(scale * (1 + 2 * op.z_weight * log_sum) *
                                           std::exp(statistics[kLossStatistics * op.tensor_rank] - largest) / sum);
    T* logits = row<T>(op.logits, r);
    const int64_t target = *row<int32_t>(op.targets, r) - op.first_row;
    const bool is_here = Range{0, op.logits.cols}.contains(target);
    // A likely target's two terms all but cancel, so it is rounded only after that.
    const float of_target = is_here ? widen(logits[target]) * factor - scale : 0;
    for_lanes(op.logits.cols,
              [=](auto d, int64_t i) HWY_ATTR { store(load(d, logits + i) * hn::Set(d, factor), d, logits + i); });
    if (is_here) logits[target] = narrow<T>(of_target);
  });
}

}  // namespace cinch::device::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cinch::device::cpu {

HWY_EXPORT(statistics_rows);
HWY_EXPORT(loss_rows);

void CpuStream::cross_entropy_statistics(const CrossEntropy& op) { HWY_DYNAMIC_DISPATCH(statistics_rows)(op); }

void CpuStream::cross_entropy(const CrossEntropy& op, Tensor losses, float scale) {
  HWY_DYNAMIC_DISPATCH(loss_rows)(op, losses, scale);
}

}  // namespace cinch::device::cpu
#endif
