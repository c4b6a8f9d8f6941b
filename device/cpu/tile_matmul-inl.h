// Matmuls of tiles that fit the first-level cache, where a library call would spend its time packing them.
#if defined(CINCH_TILE_MATMUL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef CINCH_TILE_MATMUL_INL_H
#undef CINCH_TILE_MATMUL_INL_H
#else
#define CINCH_TILE_MATMUL_INL_H
#endif

#include "device/cpu/dot-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cinch::device::cpu::HWY_NAMESPACE {

// out [rows, cols] = (or +=) a [rows, depth] * b [depth, cols]. `out` and `b` are packed and vector-aligned, with
// `cols` a multiple of kLanes. `a` is read one value at a time, so it may have any size and either orientation.
// `a`, `b` and `depth` are in the words of dot-inl.h.
struct TileMatmul {
  float* out;
  const float* a;
  const float* b;
  int64_t rows, cols, depth;
  int64_t a_row_step, a_depth_step;
  bool accumulate;
  float scale = 1;  // Of the result, with what it accumulates.
};

// One block of the result, held in registers for the whole sum.
template <typename Dot, int kRows, int kVectors>
HWY_INLINE void multiply_block(const TileMatmul& op, int64_t first_row, int64_t first_col) {
  const int64_t cols = op.cols;
  const int64_t row_step = op.a_row_step;
  const int64_t depth_step = op.a_depth_step;
  float* out = op.out + first_row * cols + first_col;
  Vector sums[kRows][kVectors];  // NOLINT(modernize-avoid-c-arrays): std::array would lose the target attributes
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kVectors; ++i) {
    const float* place = out + i / kVectors * cols + i % kVectors * kLanes;
    sums[i / kVectors][i % kVectors] = op.accumulate ? hn::Load(kWide, place) : hn::Zero(kWide);
  }
  const float* a = op.a + first_row * row_step;
  const float* b = op.b + first_col;
  for (int64_t k = op.depth; k > 0; --k, a += depth_step, b += cols) {
#pragma GCC unroll 2
    for (int pass = 0; pass < Dot::kPasses; ++pass) {
#pragma GCC unroll 16
      for (int i = 0; i < kRows * kVectors; ++i) {
        Vector& sum = sums[i / kVectors][i % kVectors];
        sum = Dot::mul_add(Dot::part(hn::Set(kWide, a[i / kVectors * row_step]), pass),
                           Dot::part(hn::Load(kWide, b + i % kVectors * kLanes), pass), sum);
      }
      end_pass<Dot>();
    }
  }
  const Vector scale = hn::Set(kWide, op.scale);
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kVectors; ++i) {
    hn::Store(sums[i / kVectors][i % kVectors] * scale, kWide, out + i / kVectors * cols + i % kVectors * kLanes);
  }
}

template <typename Dot, int kRows>
HWY_INLINE void multiply_tile_rows(const TileMatmul& op, int64_t first_row) {
  int64_t col = 0;
  for (; col + 2 * kLanes <= op.cols; col += 2 * kLanes) multiply_block<Dot, kRows, 2>(op, first_row, col);
  if (col < op.cols) multiply_block<Dot, kRows, 1>(op, first_row, col);
}

// Six rows of two vectors fill AVX2's sixteen registers. Four still keep both multipliers busy, so eight rows go as
// two fours.
template <typename Dot>
HWY_NOINLINE void tile_matmul(const TileMatmul op) {
  int64_t row = 0;
  for (; op.rows - row >= 6 && op.rows - row != 8; row += 6) multiply_tile_rows<Dot, 6>(op, row);
  for (; op.rows - row >= 4; row += 4) multiply_tile_rows<Dot, 4>(op, row);
  for (; op.rows - row >= 2; row += 2) multiply_tile_rows<Dot, 2>(op, row);
  if (row < op.rows) multiply_tile_rows<Dot, 1>(op, row);
}

}  // namespace cinch::device::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
