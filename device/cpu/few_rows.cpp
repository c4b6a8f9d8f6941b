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

// A sum goes in steps of one vector of words. The last step ends with the row, and so may overlap the one before it.
template <typename Dot>
struct Steps {
  static constexpr int64_t kValues = kLanes * Dot::kPerWord;
  int64_t depth;

  int64_t count() const { return ceil_div(depth, kValues); }
  int64_t start(int64_t step) const { return step * kValues - std::max<int64_t>(0, (step + 1) * kValues - depth); }
  int64_t floats_per_row() const { return count() * Dot::kPasses * kLanes; }
};

// to [block of rows, step, pass, row] = the vectors of a, with zeros where the last step overlaps.
template <typename Dot, typename T = typename Dot::Element>
void pack_left(float* to, const Tensor& a) {
  const Steps<Dot> steps{a.cols};
  std::array<uint8_t, kLanes * kF32Bytes> mask{};
  std::fill(mask.begin() + (steps.count() * steps.kValues - a.cols) * sizeof(T), mask.end(), 0xff);
  for (int64_t first = 0; first < a.rows; first += kBlockRows) {
    for (int64_t i = 0; i < steps.count() * Dot::kPasses; ++i) {
      const int64_t step = i / Dot::kPasses;
      for (int64_t r = first; r < std::min(first + kBlockRows, a.rows); ++r, to += kLanes) {
        const Vector words = load_words(row<T>(a, r) + steps.start(step));
        hn::Store(
            Dot::part(step + 1 < steps.count() ? words : hn::And(words, load_words(mask.data())), i % Dot::kPasses),
            kWide, to);
      }
    }
  }
}

template <typename T>
struct DotOperands {
  const float* left;
  const T* b[kBlockCols];
  int64_t depth;
  const T* ahead;  // What to fetch meanwhile, and how much of it in each step.
  int64_t ahead_step;
};

// results [kRows, kBlockCols]
template <typename Dot, int kRows, typename T>
HWY_NOINLINE void dot_block(float* results, const DotOperands<T>& given) {
  DotOperands<T> block = given;
  const Steps<Dot> steps{block.depth};
  Vector sums[kRows * kBlockCols];
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kBlockCols; ++i) sums[i] = hn::Zero(kWide);
  for (int64_t step = 0; step < steps.count(); ++step, block.ahead += block.ahead_step) {
    const int64_t at = steps.start(step);
    __builtin_prefetch(block.ahead);
    if constexpr (kRows < kBlockRows) __builtin_prefetch(block.ahead + block.ahead_step / 2);
#pragma GCC unroll 2
    for (int pass = 0; pass < Dot::kPasses; ++pass) {
      Vector right[kBlockCols];
#pragma GCC unroll 4
      for (int c = 0; c < kBlockCols; ++c) right[c] = Dot::part(load_words(block.b[c] + at), pass);
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r, block.left += kLanes) {
        const Vector left = hn::Load(kWide, block.left);
#pragma GCC unroll 4
        for (int c = 0; c < kBlockCols; ++c)
          sums[r * kBlockCols + c] = Dot::mul_add(left, right[c], sums[r * kBlockCols + c]);
      }
      end_pass<Dot>();
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kBlockCols; ++i) results[i] = hn::GetLane(hn::SumOfLanes(kWide, sums[i]));
}

// results [rows of a, kBlockCols], for the rows of b from `col` on. Meanwhile it fetches those that follow.
template <typename Dot, typename T = typename Dot::Element>
void dot_columns(float* results, const Matmul& op, const float* left, int64_t col) {
  const Steps<Dot> steps{op.a.cols};
  const auto b_row = [&](int64_t index) { return row<T>(op.b, std::min(col + index, op.b.rows - 1)); };
  DotOperands<T> block{left,
                       {b_row(0), b_row(1), b_row(2)},
                       op.a.cols,
                       b_row(2 * kBlockCols),
                       ceil_div(kBlockCols * steps.kValues, ceil_div(op.a.rows, kBlockRows))};
  if (op.a.cols < steps.kValues) {
    for (int64_t i = 0; i < op.a.rows * kBlockCols; ++i) {
      const T* a = row<T>(op.a, i / kBlockCols);
      results[i] = 0;
      for (int64_t k = 0; k < op.a.cols; ++k) results[i] += widen(a[k]) * widen(block.b[i % kBlockCols][k]);
    }
    return;
  }
  constexpr std::array kKernels{dot_block<Dot, 1, T>, dot_block<Dot, 2, T>, dot_block<Dot, 3, T>, dot_block<Dot, 4, T>};
  for (int64_t first = 0; first < op.a.rows; first += kBlockRows) {
    kKernels.at(std::min<int64_t>(kBlockRows, op.a.rows - first) - 1)(results + first * kBlockCols, block);
    block.left += kBlockRows * steps.floats_per_row();
    block.ahead += block.ahead_step * steps.count();
  }
}

void put_columns(const Matmul& op, const float* results, Range cols) {
  with_type(op.out, [&]<typename T>(T) HWY_ATTR {
    for (int64_t r = 0; r < op.out.rows; ++r) {
      T* out = row<T>(op.out, r) + cols.begin;
      for (int64_t c = 0; c < cols.size(); ++c) {
        out[c] = narrow<T>(op.scale * results[r * kBlockCols + c] + (op.accumulate ? widen(out[c]) : 0));
      }
    }
  });
}

void few_rows_part(const Matmul& op, Range cols, Workspace& workspace) {
  with_dot(op.a, [&]<typename Dot>(Dot) HWY_ATTR {
    float* left = workspace.floats(op.a.rows * Steps<Dot>{op.a.cols}.floats_per_row());
    if (op.a.cols >= Steps<Dot>::kValues) pack_left<Dot>(left, op.a);
    std::array<float, kFewRows * kBlockCols> results;
    for (int64_t col = cols.begin; col < cols.end; col += kBlockCols) {
      dot_columns<Dot>(results.data(), op, left, col);
      put_columns(op, results.data(), {col, std::min(col + kBlockCols, cols.end)});
    }
  });
}

}  // namespace cinch::device::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
// NOLINTEND(modernize-avoid-c-arrays)

#if HWY_ONCE
namespace cinch::device::cpu {

HWY_EXPORT(few_rows_part);

void few_rows_matmul(const Matmul& op) {
  ensure(op.transpose_b && !op.transpose_a && op.a.rows <= kFewRows, "a has few rows, and b is transposed");
  if (op.a.rows == 0) return;
  parallel_ranges(op.b.rows, op.b.cols, [&](Range cols) {
    thread_local Workspace workspace;
    HWY_DYNAMIC_DISPATCH(few_rows_part)(op, cols, workspace);
  });
}

}  // namespace cinch::device::cpu
#endif
