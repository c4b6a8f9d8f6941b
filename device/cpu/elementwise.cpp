// Ops that read and write each element once, so memory bounds them: copies, embedding, RoPE and SwiGLU.
#include <algorithm>

#include "device/cpu/kernels.h"
#include "device/cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/elementwise.cpp"
#include <hwy/foreach_target.h>  // NOLINT(bugprone-suspicious-include)

#include "device/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cinch::device::cpu::HWY_NAMESPACE {

void scale_row(const Tensor& to_rows, int64_t to_row, const Tensor& from_rows, int64_t from_row, float scale,
               bool accumulate) {
  with_type(to_rows, [&]<typename To>(To) HWY_ATTR {
    with_type(from_rows, [&]<typename From>(From) HWY_ATTR {
      To* to = row<To>(to_rows, to_row);
      const From* from = row<From>(from_rows, from_row);
      if (accumulate) {
        for_lanes(to_rows.cols, [=](auto d, int64_t i) HWY_ATTR {
          store(hn::MulAdd(load(d, from + i), hn::Set(d, scale), load(d, to + i)), d, to + i);
        });
      } else {
        for_lanes(to_rows.cols,
                  [=](auto d, int64_t i) HWY_ATTR { store(load(d, from + i) * hn::Set(d, scale), d, to + i); });
      }
    });
  });
}

void rope_rows(const Rope& op) {
  const int64_t size = op.angles.cols;
  const int64_t half = size / 2;
  const int64_t pitch = op.to.cols / op.heads;
  const float sign = op.inverse ? -1.0F : 1.0F;
  for_rows(op.to, op.to.cols, [&]<typename T>(T, int64_t r) HWY_ATTR {
    const float* angle =
        row(op.angles, op.positions.data != nullptr ? *row<int32_t>(op.positions, r) : r % op.angles.rows);
    T* const first = row<T>(op.to, r);
    T* const end = first + op.rotated * pitch;
    for (int64_t head = 0; head < op.heads && op.to.data != op.from.data; ++head) {
      T* padding = std::copy_n(row<T>(op.from, r) + head * (op.from.cols / op.heads), size, first + head * pitch);
      std::fill_n(padding, pitch - size, T{});
    }
    for_lanes(half, [=](auto d, int64_t i) HWY_ATTR {
      const auto cos = load(d, angle + i);
      const auto sin = load(d, angle + half + i) * hn::Set(d, sign);
      for (T* head = first; head < end; head += pitch) {
        const auto low = load(d, head + i);
        const auto high = load(d, head + half + i);
        store(hn::NegMulAdd(high, sin, low * cos), d, head + i);
        store(hn::MulAdd(low, sin, high * cos), d, head + half + i);
      }
    });
  });
}

template <typename Tag>
HWY_INLINE hn::Vec<Tag> sigmoid(Tag d, hn::Vec<Tag> x) {
  const auto one = hn::Set(d, 1.0F);
  const auto small = fast_exp(d, hn::Neg(hn::Abs(x)));
  return hn::IfThenElse(x < hn::Zero(d), small, one) / (one + small);
}

void swiglu_rows(const Tensor& hidden, const Tensor& gate_up) {
  for_rows(hidden, gate_up.cols, [&]<typename T>(T, int64_t r) HWY_ATTR {
    const T* gate = row<T>(gate_up, r);
    const T* up = gate + hidden.cols;
    T* out = row<T>(hidden, r);
    for_lanes(hidden.cols, [=](auto d, int64_t i) HWY_ATTR {
      const auto g = load(d, gate + i);
      store(g * sigmoid(d, g) * load(d, up + i), d, out + i);
    });
  });
}

void swiglu_backward_rows(const Tensor& gate_up, const Tensor& dhidden) {
  for_rows(dhidden, gate_up.cols, [&]<typename T>(T, int64_t r) HWY_ATTR {
    T* gate = row<T>(gate_up, r);
    T* up = gate + dhidden.cols;
    T* hidden = row<T>(dhidden, r);
    for_lanes(dhidden.cols, [=](auto d, int64_t i) HWY_ATTR {
      const auto g = load(d, gate + i);
      const auto u = load(d, up + i);
      const auto dh = load(d, hidden + i);
      const auto s = sigmoid(d, g);
      const auto silu = g * s;
      const auto slope = hn::MulAdd(silu, hn::Set(d, 1.0F) - s, s);
      store(dh * u * slope, d, gate + i);
      store(dh * silu, d, up + i);
      store(silu * u, d, hidden + i);
    });
  });
}

}  // namespace cinch::device::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cinch::device::cpu {

HWY_EXPORT(scale_row);
HWY_EXPORT(rope_rows);
HWY_EXPORT(swiglu_rows);
HWY_EXPORT(swiglu_backward_rows);

void scaled_copy(Tensor to, Tensor from, float scale, bool accumulate) {
  ensure(to.same_shape(from), "the shapes of a copy agree");
  parallel_for(to.rows, to.cols, [&](int64_t r) {
    HWY_DYNAMIC_DISPATCH(scale_row)(to, r, from, r, scale, accumulate);
  });
}

void CpuStream::embed(const Embedding& op) {
  parallel_for(op.stream.rows, op.stream.cols, [&](int64_t t) {
    const int64_t entry = *row<int32_t>(op.tokens, t) - op.first_row;
    if (Range{0, op.table.rows}.contains(entry)) {
      HWY_DYNAMIC_DISPATCH(scale_row)(op.stream, t, op.table, entry, op.scale, false);
    } else {
      std::fill_n(row_bytes(op.stream, t), op.stream.cols * size_of(op.stream.dtype), std::byte{});
    }
  });
}

// Threads share out the table, not the tokens, so that each row is summed in token order.
void CpuStream::embed_backward(const Embedding& op) {
  parallel_ranges(op.table.rows, ceil_div(op.stream.size(), op.table.rows), [&](Range entries) {
    for (int64_t t = 0; t < op.stream.rows; ++t) {
      const int64_t entry = *row<int32_t>(op.tokens, t) - op.first_row;
      if (!entries.contains(entry)) continue;
      HWY_DYNAMIC_DISPATCH(scale_row)(op.table, entry, op.stream, t, op.scale, true);
    }
  });
}

void CpuStream::rope(const Rope& op) { HWY_DYNAMIC_DISPATCH(rope_rows)(op); }

void CpuStream::swiglu(Tensor hidden, Tensor gate_up) { HWY_DYNAMIC_DISPATCH(swiglu_rows)(hidden, gate_up); }

void CpuStream::swiglu_backward(Tensor gate_up, Tensor dhidden) {
  HWY_DYNAMIC_DISPATCH(swiglu_backward_rows)(gate_up, dhidden);
}

}  // namespace cinch::device::cpu
#endif
