// How matmul kernels multiply. They move 32-bit words, typed as float, which hold one f32 or two bf16 values that are
// neighbours along the sum. So one kernel serves both types, given one of the three kinds of dot product here:
//   for (pass < Dot::kPasses) sum = Dot::mul_add(Dot::part(a, pass), Dot::part(b, pass), sum);
#if defined(CINCH_DOT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef CINCH_DOT_INL_H
#undef CINCH_DOT_INL_H
#else
#define CINCH_DOT_INL_H
#endif

#include "device/cpu/isa.h"
#include "device/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cinch::device::cpu::HWY_NAMESPACE {

struct F32Dot {
  using Element = float;
  static constexpr int kPerWord = 1;
  static constexpr int kPasses = 1;

  static HWY_INLINE Vector part(Vector words, int /*pass*/) { return words; }
  static HWY_INLINE Vector mul_add(Vector a, Vector b, Vector sum) { return hn::MulAdd(a, b, sum); }
};

// The second value of each pair and then the first, as the instruction below takes them.
struct SplitBf16Dot : F32Dot {
  using Element = Bf16;
  static constexpr int kPerWord = 2;
  static constexpr int kPasses = 2;

  static HWY_INLINE Vector part(Vector words, int pass) {
    const hn::RebindToUnsigned<Wide> du;
    const auto bits = hn::BitCast(du, words);
    // A mask would take a register.
    return hn::BitCast(kWide, hn::ShiftLeft<16>(pass == 0 ? hn::ShiftRight<16>(bits) : bits));
  }
};

#if HWY_TARGET == HWY_AVX3
// Highway 1.0.3 has no target with this instruction.
struct NativeBf16Dot : F32Dot {
  using Element = Bf16;
  static constexpr int kPerWord = 2;

  static HWY_INLINE Vector mul_add(Vector a, Vector b, Vector sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
};
#else
using NativeBf16Dot = SplitBf16Dot;
#endif

// Keeps the compiler from holding the operands of two passes at once, for which AVX2 has no registers.
template <typename Dot>
HWY_INLINE void end_pass() {
  if constexpr (Dot::kPasses > 1) asm volatile("" ::: "memory");
}

// Calls body(Dot{}) with the fastest for the type of `tensor`.
template <typename Body>
HWY_INLINE void with_dot(const Tensor& tensor, const Body& body) {
  switch (tensor.dtype) {
    case DType::F32:
      return body(F32Dot{});
    case DType::BF16:
      return has_bf16() ? body(NativeBf16Dot{}) : body(SplitBf16Dot{});
    case DType::I32:
      refuse_type();
  }
}

// The words that hold these values, rounded.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> pair_of(Tag d, hn::Vec<Tag> first, hn::Vec<Tag> second) {
  return hn::BitCast(d, hn::Or(bf16_bits(d, first), hn::ShiftLeft<16>(bf16_bits(d, second))));
}

}  // namespace cinch::device::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
