// Vector helpers. Highway compiles a kernel file once per instruction set, and this guard lets it in each time.
#if defined(CINCH_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef CINCH_VECTOR_INL_H
#undef CINCH_VECTOR_INL_H
#else
#define CINCH_VECTOR_INL_H
#endif

#include <hwy/highway.h>

#include <cstdint>

#include "device/cpu/elements.h"
#include "device/cpu/threads.h"

HWY_BEFORE_NAMESPACE();
namespace cinch::device::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Wide = hn::CappedTag<float, 16>;
using Vector = hn::Vec<Wide>;
inline constexpr Wide kWide;
inline constexpr int64_t kLanes = hn::MaxLanes(kWide);

// Calls body(T{}) for the floating type T of `tensor`.
template <typename Body>
HWY_INLINE void with_type(const Tensor& tensor, const Body& body) {
  switch (tensor.dtype) {
    case DType::F32:
      return body(float{});
    case DType::BF16:
      return body(Bf16{});
    case DType::I32:
      refuse_type();
  }
}

// Likewise body(T{}, S{}), where `stream` has the type of `tensor`, or is f32.
template <typename Body>
HWY_INLINE void with_types(const Tensor& tensor, const Tensor& stream, const Body& body) {
  if (stream.dtype == DType::BF16) return body(Bf16{}, Bf16{});
  with_type(tensor, [&](auto type) HWY_ATTR { body(type, float{}); });
}

// Calls body(T{}, r) for each row r of `tensor`, on as many threads as pay.
template <typename Body>
HWY_INLINE void for_rows(const Tensor& tensor, int64_t elements_per_row, const Body& body) {
  parallel_ranges(tensor.rows, elements_per_row, [&](Range rows) HWY_ATTR {
    with_type(tensor, [&](auto type) HWY_ATTR {
      for (int64_t r = rows.begin; r < rows.end; ++r) body(type, r);
    });
  });
}

// As narrow<Bf16>(), in the low half of each lane.
template <typename Tag>
HWY_INLINE auto bf16_bits(Tag d, hn::Vec<Tag> x) {
  const hn::RebindToUnsigned<Tag> du;
  const auto bits = hn::BitCast(du, hn::IfThenElse(x == x, x, hn::Set(d, NAN)));  // NOLINT(misc-redundant-expression)
  return hn::ShiftRight<16>(bits + hn::Set(du, 0x7fff) + hn::And(hn::ShiftRight<16>(bits), hn::Set(du, 1)));
}

// Kernels compute on f32 lanes, whatever type T these two read and write.
template <typename Tag, typename T>
HWY_INLINE hn::Vec<Tag> load(Tag d, const T* from) {
  if constexpr (std::is_same_v<T, Bf16>) {
    const auto halves = hn::LoadU(hn::Rebind<uint16_t, Tag>(), &from->bits);
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<Tag>(), halves)));
  } else {
    return hn::LoadU(d, from);
  }
}

// Returns the values as they will be read back.
template <typename Tag, typename T>
HWY_INLINE hn::Vec<Tag> store(hn::Vec<Tag> x, Tag d, T* to) {
  if constexpr (std::is_same_v<T, Bf16>) {
    const hn::Rebind<uint16_t, Tag> halves;
    const auto bits = bf16_bits(d, x);
    hn::StoreU(hn::DemoteTo(halves, hn::BitCast(hn::RebindToSigned<Tag>(), bits)), halves, &to->bits);
    return hn::BitCast(d, hn::ShiftLeft<16>(bits));
  } else {
    hn::StoreU(x, d, to);
    return x;
  }
}

// Calls body(d, i) so that the vectors of the tags `d` at the offsets `i` cover 0 to `count` - 1 exactly.
template <typename Body>
HWY_INLINE void for_lanes(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(kWide, i);
  if constexpr (kLanes > 4) {
    for (; i + 4 <= count; i += 4) body(hn::CappedTag<float, 4>(), i);
  }
  for (; i < count; ++i) body(hn::CappedTag<float, 1>(), i);
}

// The sum of term(d, i) over the same cover. Four running sums hide the latency of the additions.
template <typename Term>
HWY_INLINE float sum_lanes(int64_t count, const Term& term) {
  Vector a = hn::Zero(kWide);
  Vector b = a;
  Vector c = a;
  Vector d = a;
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    a += term(kWide, i);
    b += term(kWide, i + kLanes);
    c += term(kWide, i + 2 * kLanes);
    d += term(kWide, i + 3 * kLanes);
  }
  for (; i + kLanes <= count; i += kLanes) a += term(kWide, i);
  float sum = hn::GetLane(hn::SumOfLanes(kWide, (a + b) + (c + d)));
  for (; i < count; ++i) sum += hn::GetLane(term(hn::CappedTag<float, 1>(), i));
  return sum;
}

// e^x for x below 80, to a relative error of 3e-7, in half the instructions of Highway's general Exp.
// NaN stays NaN. Below -64 the result is 0, which keeps slow subnormal numbers out of the matmuls that follow.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> fast_exp(Tag d, hn::Vec<Tag> x) {
  // Adding 1.5 * 2^23 rounds x / ln 2 to a whole n and leaves n + 127, the exponent field of 2^n, in the low bits.
  const auto magic = hn::Set(d, 12582912.0F + 127.0F);
  const auto shifted = hn::MulAdd(x, hn::Set(d, 1.44269504F), magic);
  const auto n = shifted - magic;
  const auto power = hn::BitCast(d, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Tag>(), shifted)));
  // ln 2 comes in two parts, so that the remainder r is exact.
  const auto r = hn::NegMulAdd(n, hn::Set(d, 1.42860677e-6F), hn::NegMulAdd(n, hn::Set(d, 0.693145752F), x));
  // A least-squares fit of e^r on |r| <= ln 2 / 2.
  auto series = hn::MulAdd(r, hn::Set(d, 0.00826153401F), hn::Set(d, 0.0418987722F));
  series = hn::MulAdd(r, series, hn::Set(d, 0.166681146F));
  series = hn::MulAdd(r, series, hn::Set(d, 0.499991407F));
  series = hn::MulAdd(r, series, hn::Set(d, 0.999999531F));
  series = hn::MulAdd(r, series, hn::Set(d, 1.0F));
  return hn::IfThenZeroElse(x < hn::Set(d, -64.0F), series * power);
}

}  // namespace cinch::device::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
