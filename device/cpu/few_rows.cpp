// out = a b^T for the few rows of a decoding step. Reading b bounds it, so b is read once, where it lies. A value is
// the sum of a row of each, in an order that depends on their length alone, and so is the same in any batch.
#include <algorithm>
#include <array>

#include "device/cpu/kernels.h"
#include "device/cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/few_rows.cpp"
#include <hwy/foreach_target.h>  // NOLINT(bugprone-suspicious-include)

#include "device/cpu/dot-inl.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array would lose the target attributes
HWY_BEFORE_NAMESPACE();
namespace cinch::device::cpu::HWY_NAMESPACE {

// Their 12 sums, 3 vectors of b and one of a fill AVX2's registers.
constexpr int kBlockRows = 4;
constexpr int kBlockCols = 3;

template <typename T>
HWY_INLINE Vector load_words(const T* from) {
  return hn::LoadU(kWide, reinterpret_cast<const float*>(from));
}

// One vector's worth of the sums. With kMasked, only of the values of b that `keep` covers.
template <typename Dot, int kRows, bool kMasked, typename T>
HWY_INLINE void add_terms(Vector (&sums)[kRows][kBlockCols], const T* a, int64_t a_stride,
                          const T* const (&b)[kBlockCols], int64_t at, Vector keep) {
#pragma GCC unroll 2
  for (int pass = 0; pass < Dot::kPasses; ++pass) {
    Vector right[kBlockCols];
#pragma GCC unroll 4
    for (int c = 0; c < kBlockCols; ++c) {
      right[c] = Dot::part(kMasked ? hn::And(load_words(b[c] + at), keep) : load_words(b[c] + at), pass);
    }
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      const Vector left = Dot::part(load_words(a + r * a_stride + at), pass);
#pragma GCC unroll 4
      for (int c = 0; c < kBlockCols; ++c) sums[r][c] = Dot::mul_add(left, right[c], sums[r][c]);
    }
    end_pass<Dot>();
  }
}

// results [kRows, kBlockCols] of the rows of a from `first_row` on. It fetches `ahead`, as long as kRows rows of b.
template <typename Dot, int kRows, typename T>
HWY_NOINLINE void dot_block(float* results, const Tensor& a_rows, int64_t first_row, const T* const (&b)[kBlockCols],
                            const T* ahead, int64_t ahead_step, Vector keep) {
  constexpr int64_t kStep = kLanes * Dot::kPerWord;
  const T* a = row<T>(a_rows, first_row);
  const T* const own_b[kBlockCols]{b[0], b[1], b[2]};
  const int64_t stride = a_rows.stride;
  const int64_t depth = a_rows.cols;
  Vector sums[kRows][kBlockCols];
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kBlockCols; ++i) sums[i / kBlockCols][i % kBlockCols] = hn::Zero(kWide);
  int64_t at = 0;
  for (; at + kStep <= depth; at += kStep, ahead += ahead_step) {
    __builtin_prefetch(ahead);
    if constexpr (kRows < kBlockRows) __builtin_prefetch(ahead + ahead_step / 2);
    add_terms<Dot, kRows, false>(sums, a, stride, own_b, at, keep);
  }
  // The last vector overlaps the one before it.
  if (at < depth) add_terms<Dot, kRows, true>(sums, a, stride, own_b, depth - kStep, keep);
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kBlockCols; ++i) {
    results[i] = hn::GetLane(hn::SumOfLanes(kWide, sums[i / kBlockCols][i % kBlockCols]));
  }
}

// results [rows of a, kBlockCols], for the rows of b from `col` on. Meanwhile it fetches those that follow.
template <typename Dot, typename T = typename Dot::Element>
void dot_columns(float* results, const Matmul& op, int64_t col, Vector keep) {
  constexpr int64_t kStep = kLanes * Dot::kPerWord;
  const T* b[kBlockCols];
  for (int c = 0; c < kBlockCols; ++c) b[c] = row<T>(op.b, std::min(col + c, op.b.rows - 1));
  if (op.a.cols < kStep) {
    for (int64_t i = 0; i < op.a.rows * kBlockCols; ++i) {
      const T* a = row<T>(op.a, i / kBlockCols);
      results[i] = 0;
      for (int64_t k = 0; k < op.a.cols; ++k) results[i] += widen(a[k]) * widen(b[i % kBlockCols][k]);
    }
    return;
  }
  const int64_t blocks = ceil_div(op.a.rows, kBlockRows);
  const int64_t ahead_step = ceil_div(kBlockCols * kStep, blocks);
  const T* ahead = row<T>(op.b, std::min(col + 2 * kBlockCols, op.b.rows - 1));
  for (int64_t first = 0; first < op.a.rows; first += kBlockRows, ahead += ahead_step * (op.a.cols / kStep)) {
    constexpr std::array kBlocks{dot_block<Dot, 1, T>, dot_block<Dot, 2, T>, dot_block<Dot, 3, T>,
                                 dot_block<Dot, 4, T>};
    kBlocks.at(std::min<int64_t>(kBlockRows, op.a.rows - first) - 1)(results + first * kBlockCols, op.a, first, b,
                                                                     ahead, ahead_step, keep);
  }
}

void few_rows_part(const Matmul& op, Range cols) {
  const int64_t tail_bytes = op.a.cols * size_of(op.a.dtype) % (kLanes * kF32Bytes);
  std::array<uint8_t, kLanes * kF32Bytes> tail{};
  std::fill(tail.end() - tail_bytes, tail.end(), 0xff);
  const Vector keep = load_words(tail.data());
  for (int64_t col = cols.begin; col < cols.end; col += kBlockCols) {
    std::array<float, kFewRows * kBlockCols> results;
    with_dot(op.a, [&]<typename Dot>(Dot) HWY_ATTR { dot_columns<Dot>(results.data(), op, col, keep); });
    with_type(op.out, [&]<typename T>(T) HWY_ATTR {
      const int64_t count = std::min<int64_t>(kBlockCols, cols.end - col);
      for (int64_t r = 0; r < op.out.rows; ++r) {
        T* out = row<T>(op.out, r) + col;
        for (int64_t c = 0; c < count; ++c) {
          out[c] = narrow<T>(op.scale * results[r * kBlockCols + c] + (op.accumulate ? widen(out[c]) : 0));
        }
      }
    });
  }
}

}  // namespace cinch::device::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
// NOLINTEND(modernize-avoid-c-arrays)

#if HWY_ONCE
namespace cinch::device::cpu {

HWY_EXPORT(few_rows_part);

void few_rows_matmul(const Matmul& op) {
  ensure(op.transpose_b && !op.transpose_a && op.a.rows <= kFewRows, "a has few rows, and b is transposed");
  parallel_shares(op.b.rows, op.b.cols, [&](Range cols) { HWY_DYNAMIC_DISPATCH(few_rows_part)(op, cols); });
}

}  // namespace cinch::device::cpu
#endif
