// A matmul whose left operand is read where it lies, row by row, and whose right one is packed a block at a time.
// It is for AMD processors with AVX2 but no AVX-512. There oneDNN loses a third of its speed on rows whose length is a
// power of two, and some 5% on the others.
#include <algorithm>
#include <numeric>

#include "device/cpu/isa.h"
#include "device/cpu/kernels.h"
#include "device/cpu/threads.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define CINCH_AVX2 [[gnu::target("avx2,fma")]]

// NOLINTBEGIN(modernize-avoid-c-arrays, portability-simd-intrinsics)
namespace cinch::device::cpu {
namespace {

// A tile of the result fills 12 of the 16 registers.
constexpr int kTileRows = 6;
constexpr int64_t kLanes = 8;
constexpr int64_t kPanel = 2 * kLanes;
// A block of b takes half of the second-level cache, and a tile's rows of a stay in the first.
constexpr int64_t kBlockDepth = 512;
constexpr int64_t kBlockPanels = 8;

// Panels of [depth, kPanel], with zeros beyond the last column.
struct PackedBlock {
  float* panels;
  Range cols, depth;
};

float* own_panels() {
  thread_local Workspace workspace;
  return workspace.floats(kBlockDepth * kBlockPanels * kPanel);
}

// Takes 4 values of each of 8 rows, and writes them as 4 rows of a panel.
CINCH_AVX2 inline void transpose_into(float* to, const float* from, int64_t stride) {
  __m256 rows[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) rows[i] = _mm256_loadu2_m128(from + (i + 4) * stride, from + i * stride);
  const __m256 low[2]{_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3])};
  const __m256 high[2]{_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])};
  _mm256_store_ps(to, _mm256_shuffle_ps(low[0], low[1], 0x44));
  _mm256_store_ps(to + kPanel, _mm256_shuffle_ps(low[0], low[1], 0xee));
  _mm256_store_ps(to + 2 * kPanel, _mm256_shuffle_ps(high[0], high[1], 0x44));
  _mm256_store_ps(to + 3 * kPanel, _mm256_shuffle_ps(high[0], high[1], 0xee));
}

// Weights come from main memory, so both ways of packing fetch the rows that follow.
CINCH_AVX2 void pack_transposed(const Tensor& b, const PackedBlock& block) {
  const int64_t depth = block.depth.size();
  const int64_t stride = b.stride;
  for (int64_t col = 0; col < round_up(block.cols.size(), kPanel); col += kLanes) {
    float* to = block.panels + col / kPanel * kPanel * depth + col % kPanel;
    const int64_t live = std::clamp<int64_t>(block.cols.size() - col, 0, kLanes);
    const float* from = row(b, live > 0 ? block.cols.begin + col : 0) + block.depth.begin;
    const int64_t ahead = block.cols.begin + col + 2 * kLanes <= b.rows ? kLanes : 0;
    int64_t k = 0;
    for (; live == kLanes && k + 4 <= depth; k += 4) {
      const float* next = from + (ahead + k / 4 % 4) * stride + k;
      __builtin_prefetch(next, 0, 2);
      __builtin_prefetch(next + 4 * stride, 0, 2);
      transpose_into(to + k * kPanel, from + k, stride);
    }
    for (; k < depth; ++k) {
      for (int64_t i = 0; i < kLanes; ++i) to[k * kPanel + i] = i < live ? from[i * stride + k] : 0;
    }
  }
}

// Four rows at a time, so that each panel gets whole runs of cache lines.
CINCH_AVX2 void pack_straight(const Tensor& b, const PackedBlock& block) {
  const int64_t depth = block.depth.size();
  const int64_t cols = block.cols.size();
  const int64_t stride = b.stride;
  for (int64_t first = 0; first < depth; first += 4) {
    const int64_t rows = std::min<int64_t>(4, depth - first);
    const int64_t ahead = block.depth.begin + first + 12 <= b.rows ? 8 * stride : 0;
    const float* corner = row(b, block.depth.begin + first) + block.cols.begin;
    for (int64_t col = 0; col < cols; col += kPanel) {
      float* to = block.panels + col * depth + first * kPanel;
      const float* from = corner + col;
      for (int64_t k = 0; k < rows; ++k, to += kPanel, from += stride) {
        __builtin_prefetch(from + ahead, 0, 2);
        if (col + kPanel <= cols) {
          _mm256_store_ps(to, _mm256_loadu_ps(from));
          _mm256_store_ps(to + kLanes, _mm256_loadu_ps(from + kLanes));
        } else {
          std::fill(std::copy_n(from, cols - col, to), to + kPanel, 0.0F);
        }
      }
    }
  }
}

struct Tile {
  float* out;
  const float* a;
  const float* panel;
  int64_t out_stride, a_stride, depth, cols;
  float scale;
  bool accumulate;
};

template <int kRows, int kVectors>
CINCH_AVX2 [[gnu::always_inline]] inline void multiply_tile(const Tile& tile) {
  __m256 sums[kRows * kVectors];
#pragma GCC unroll 12
  for (int i = 0; i < kRows * kVectors; ++i) {
    sums[i] = _mm256_setzero_ps();
    __builtin_prefetch(tile.out + i / kVectors * tile.out_stride + i % kVectors * (tile.cols - 1));
  }
  const float* panel = tile.panel;
  // Unrolled, g++ runs out of registers.
#pragma GCC unroll 1
  for (int64_t k = 0; k < tile.depth; ++k, panel += kPanel) {
#pragma GCC unroll 12
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i] = _mm256_fmadd_ps(_mm256_set1_ps(tile.a[i / kVectors * tile.a_stride + k]),
                                _mm256_load_ps(panel + i % kVectors * kLanes), sums[i]);
    }
  }
  const __m256 scale = _mm256_set1_ps(tile.scale);
#pragma GCC unroll 12
  for (int i = 0; i < kRows * kVectors; ++i) {
    float* out = tile.out + i / kVectors * tile.out_stride + i % kVectors * kLanes;
    const int64_t live = tile.cols - i % kVectors * kLanes;
    if (live >= kLanes) {
      _mm256_storeu_ps(out, tile.accumulate ? _mm256_fmadd_ps(sums[i], scale, _mm256_loadu_ps(out)) : sums[i] * scale);
    } else {
      const __m256 result = sums[i];
      for (int64_t j = 0; j < live; ++j)
        out[j] = tile.accumulate ? __builtin_fmaf(result[j], tile.scale, out[j]) : result[j] * tile.scale;
    }
  }
}

template <int kRows>
CINCH_AVX2 [[gnu::noinline]] void multiply_rows(const Matmul& op, const PackedBlock& block, int64_t first_row) {
  Tile tile{.out = row(op.out, first_row) + block.cols.begin,
            .a = row(op.a, first_row) + block.depth.begin,
            .panel = block.panels,
            .out_stride = op.out.stride,
            .a_stride = op.a.stride,
            .depth = block.depth.size(),
            .cols = kPanel,
            .scale = op.scale,
            .accumulate = op.accumulate || block.depth.begin > 0};
  int64_t left = block.cols.size();
  for (; left >= kPanel; left -= kPanel, tile.out += kPanel, tile.panel += kPanel * tile.depth) {
    multiply_tile<kRows, 2>(tile);
  }
  tile.cols = left;
  if (left > kLanes) {
    multiply_tile<kRows, 2>(tile);
  } else if (left > 0) {
    multiply_tile<kRows, 1>(tile);
  }
}

void multiply_part(const Matmul& op, Range rows, Range cols) {
  const int64_t depth = op.a.cols;
  const int64_t step = round_up(ceil_div(depth, ceil_div(depth, kBlockDepth)), 4);
  for (int64_t k = 0; k < depth; k += step) {
    const PackedBlock block{own_panels(), cols, {k, std::min(k + step, depth)}};
    (op.transpose_b ? pack_transposed : pack_straight)(op.b, block);
    int64_t at = rows.begin;
    for (; rows.end - at >= kTileRows && rows.end - at != 8; at += kTileRows) multiply_rows<kTileRows>(op, block, at);
    for (; rows.end - at >= 4; at += 4) multiply_rows<4>(op, block, at);
    for (; at < rows.end; ++at) multiply_rows<1>(op, block, at);
  }
}

}  // namespace

bool panel_matmul_pays(const Matmul& op) {
  constexpr int64_t kLeastRows = 24;  // Fewer do not repay the packing.
  static const bool suits = __builtin_cpu_is("amd") && has_avx2() && !has_avx512();
  return suits && !op.transpose_a && op.out.rows >= kLeastRows && op.out.cols > 0 && op.a.cols > 0;
}

// Threads take parts as they come free. A value's sum has one order, whoever computes it.
void panel_matmul(const Matmul& op) {
  constexpr int64_t kMultipliesPerThread = 1 << 17;
  const int64_t useful = std::max<int64_t>(1, op.out.size() * op.a.cols / kMultipliesPerThread);
  const int64_t threads = omp_in_parallel() != 0 ? 1 : std::min<int64_t>(omp_get_max_threads(), useful);
  const int64_t panels = ceil_div(op.out.cols, kPanel);
  const int64_t blocks = ceil_div(panels, kBlockPanels);
  // Each part packs its own block, so rows are cut only where the blocks alone would leave threads idle.
  const int64_t cuts = blocks >= 8 * threads ? 1 : threads / std::gcd(threads, blocks);
  const int64_t tiles = ceil_div(op.out.rows, kTileRows);
  const auto multiply = [&](int64_t part) {
    multiply_part(op, intersect(shard(tiles, cuts, part % cuts).scaled(kTileRows), {0, op.out.rows}),
                  intersect(shard(panels, blocks, part / cuts).scaled(kPanel), {0, op.out.cols}));
  };
  if (threads == 1) {
    for (int64_t part = 0; part < blocks; ++part) multiply(part);
    return;
  }
#pragma omp parallel for schedule(dynamic)
  for (int64_t part = 0; part < blocks * cuts; ++part) multiply(part);
}

}  // namespace cinch::device::cpu
// NOLINTEND(modernize-avoid-c-arrays, portability-simd-intrinsics)

#else

namespace cinch::device::cpu {

bool panel_matmul_pays(const Matmul& /*op*/) { return false; }
void panel_matmul(const Matmul& /*op*/) { ensure(false, "the panel matmul is for x86"); }

}  // namespace cinch::device::cpu

#endif
