// RMSNorm. A row stays in the first-level cache between its sum and its rewrite, so memory sees it once.
#include <algorithm>
#include <cmath>

#include "device/cpu/kernels.h"
#include "device/cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/norm.cpp"
#include <hwy/foreach_target.h>  // NOLINT(bugprone-suspicious-include)

#include "device/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cinch::device::cpu::HWY_NAMESPACE {

// T is the type of activations, X that of the stream, and Y one of the two.
template <typename T, typename X, typename Y>
void norm_rows_as(const NormForward& op, Range rows) {
  const int64_t width = op.x.cols;
  const Y* norm_weight = row<Y>(op.norm_weight, 0);
  for (int64_t r = rows.begin; r < rows.end; ++r) {
    const X* x = row<X>(op.x, r);
    T* normed = row<T>(op.normed, r);
    Y* y = row<Y>(op.y, r);
    if (op.addend.data != nullptr) {
      X* sum = row<X>(op.updated, r);
      const T* addend = row<T>(op.addend, r);
      for_lanes(op.addend.cols, [=, scale = op.scale](auto d, int64_t i) HWY_ATTR {
        store(hn::MulAdd(load(d, addend + i), hn::Set(d, scale), load(d, sum + i)), d, sum + i);
      });
    }
    const float total = op.centered ? sum_lanes(width, [=](auto d, int64_t i) HWY_ATTR { return load(d, x + i); }) : 0;
    const float mean = total / static_cast<float>(width);
    const float squares = sum_lanes(width, [=](auto d, int64_t i) HWY_ATTR {
      const auto value = load(d, x + i) - hn::Set(d, mean);
      return value * value;
    });
    // Squares that overflow would norm the row to zero, and hide a diverged run behind a finite loss.
    const float rstd = std::isinf(squares) ? NAN : op.boost / std::sqrt(squares / static_cast<float>(width) + op.eps);
    *row(op.rstd, r) = rstd;
    for_lanes(width, [=](auto d, int64_t i) HWY_ATTR {
      const auto value = (load(d, x + i) - hn::Set(d, mean)) * hn::Set(d, rstd);
      const auto kept = store(value, d, normed + i);
      store((std::is_same_v<Y, T> ? kept : value) * load(d, norm_weight + i), d, y + i);
    });
  }
}

void norm_rows(const NormForward& op, Range rows) {
  with_types(op.normed, op.x, [&]<typename T, typename X>(T, X) HWY_ATTR {
    (op.y.dtype == op.x.dtype ? norm_rows_as<T, X, X> : norm_rows_as<T, X, T>)(op, rows);
  });
}

void norm_weight_rows(const Tensor& y, const Tensor& normed, const Tensor& norm_weights) {
  for_rows(y, y.cols, [&]<typename T>(T, int64_t r) HWY_ATTR {
    for_lanes(y.cols,
              [norm_weight = row<T>(norm_weights, 0), from = row<T>(normed, r), to = row<T>(y, r)](auto d, int64_t i)
                  HWY_ATTR { store(load(d, from + i) * load(d, norm_weight + i), d, to + i); });
  });
}

// dx = rstd * (g - normed * mean(g * normed) / boost^2), where g = dy * norm_weight, less its mean if centered.
// Overwrites dgain [W] with the rows' part of it.
template <typename T, typename X, typename Y>
void norm_backward_rows_as(const NormBackward& op, Range rows, float* dnorm_weight) {
  const int64_t width = op.dy.cols;
  const bool in_place = op.dx.data == op.dy.data;
  const Y* norm_weight = row<Y>(op.norm_weight, 0);
  std::fill_n(dnorm_weight, width, 0.0F);
  for (int64_t r = rows.begin; r < rows.end; ++r) {
    const T* normed = row<T>(op.normed, r);
    Y* dy = row<Y>(op.dy, r);
    X* dx = row<X>(op.dx, r);
    const float rstd = *row(op.rstd, r);
    const float along = sum_lanes(width, [=](auto d, int64_t i) HWY_ATTR {
      const auto product = load(d, dy + i) * load(d, normed + i);
      store(load(d, dnorm_weight + i) + product, d, dnorm_weight + i);
      return product * load(d, norm_weight + i);
    });
    const float mean = along / (static_cast<float>(width) * op.boost * op.boost);
    const auto weighted = [=](auto d, int64_t i) HWY_ATTR { return load(d, dy + i) * load(d, norm_weight + i); };
    const float shift = op.centered ? sum_lanes(width, weighted) / static_cast<float>(width) : 0;
    for_lanes(width, [=](auto d, int64_t i) HWY_ATTR {
      const auto n = load(d, normed + i);
      const auto g = load(d, norm_weight + i);
      auto result = hn::NegMulAdd(n, hn::Set(d, mean), weighted(d, i) - hn::Set(d, shift)) * hn::Set(d, rstd);
      if (!in_place) {
        result += load(d, dx + i);
        store(n * g, d, dy + i);
      }
      store(result, d, dx + i);
    });
  }
}

void norm_backward_rows(const NormBackward& op, Range rows, float* dnorm_weight) {
  with_types(op.normed, op.dx, [&]<typename T, typename X>(T, X) HWY_ATTR {
    (op.dy.dtype == op.dx.dtype ? norm_backward_rows_as<T, X, X> : norm_backward_rows_as<T, X, T>)(op, rows,
                                                                                                   dnorm_weight);
  });
}

}  // namespace cinch::device::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cinch::device::cpu {

HWY_EXPORT(norm_rows);
HWY_EXPORT(norm_weight_rows);
HWY_EXPORT(norm_backward_rows);

void CpuStream::rms_norm(const NormForward& op) {
  parallel_ranges(op.x.rows, op.x.cols, [&](Range rows) { HWY_DYNAMIC_DISPATCH(norm_rows)(op, rows); });
}

void CpuStream::apply_norm_weight(Tensor y, Tensor normed, Tensor norm_weight) {
  HWY_DYNAMIC_DISPATCH(norm_weight_rows)(y, normed, norm_weight);
}

// The norm weight's gradient is summed over fixed blocks of rows and then over the blocks, whatever the number of
// threads.
void CpuStream::rms_norm_backward(const NormBackward& op) {
  constexpr int64_t kBlockRows = 32;
  const int64_t width = op.dy.cols;
  const int64_t blocks = ceil_div(op.dy.rows, kBlockRows);
  float* parts = workspace_.floats(blocks * width);
  parallel_for(blocks, kBlockRows * width, [&](int64_t block) {
    HWY_DYNAMIC_DISPATCH(norm_backward_rows)(op, shard(op.dy.rows, blocks, block), parts + block * width);
  });
  for (int64_t block = 0; block < blocks; ++block) {
    scaled_copy(op.dnorm_weight, Tensor::packed(reinterpret_cast<std::byte*>(parts + block * width), 1, width), 1,
                true);
  }
}

}  // namespace cinch::device::cpu
#endif
