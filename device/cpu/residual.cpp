// Runs the ops of device/rows on a CPU, where a team is one thread and a pack is a vector.
#include "device/residual.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "device/cpu/kernels.h"
#include "device/cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/residual.cpp"
#include <hwy/foreach_target.h>  // NOLINT(bugprone-suspicious-include)

#include "device/cpu/vector-inl.h"

#define CINCH_ROW HWY_INLINE
#define CINCH_UNROLL _Pragma("GCC unroll 16")
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define CINCH_OWN_PACKS(c, cols) for (int64_t c = 0; c < (cols); c += kLanes)

HWY_BEFORE_NAMESPACE();
namespace cinch::device::cpu::HWY_NAMESPACE {

using Pack = Vector;

CINCH_ROW Pack splat(float value) { return hn::Set(kWide, value); }
CINCH_ROW Pack exp_of(Pack x) { return fast_exp(kWide, x); }
CINCH_ROW Pack if_negative(Pack x, Pack then, Pack otherwise) { return hn::IfThenElse(x < splat(0), then, otherwise); }

template <typename T>
HWY_NOINLINE Pack load_tail(const T* from, int64_t left) {
  std::array<T, kLanes> values{};
  std::copy_n(from, left, values.begin());
  return load(kWide, values.data());
}

template <typename T>
CINCH_ROW Pack load(const T* from, int64_t left) {
  if (HWY_LIKELY(left >= kLanes)) return load(kWide, from);
  if (left <= 0) return splat(0);
#if !HWY_MEM_OPS_MIGHT_FAULT
  if constexpr (std::is_same_v<T, float>) return hn::MaskedLoad(hn::FirstN(kWide, left), kWide, from);
#endif
  return load_tail(from, left);
}

template <typename T>
HWY_NOINLINE void store_tail(T* to, int64_t left, Pack pack) {
  std::array<T, kLanes> values{};
  store(pack, kWide, values.data());
  std::copy_n(values.begin(), left, to);
}

template <typename T>
CINCH_ROW void store(T* to, int64_t left, Pack pack) {
  if (HWY_LIKELY(left >= kLanes)) {
    store(pack, kWide, to);
  } else if (left > 0) {
    store_tail(to, left, pack);
  }
}

struct Team {
  float* notes;
  float* sums;

  static int lane() { return 0; }
  static int lanes() { return 1; }
  static void meet() {}
  static float sum(float value) { return value; }
  static CINCH_ROW float sum(Pack pack) { return hn::GetLane(hn::SumOfLanes(kWide, pack)); }
  static constexpr int kSide = kStreams;
  template <bool kByRows, typename Combine>
  static CINCH_ROW float along_line(float value, Combine /*combine*/) {
    return value;
  }
  static float& log_sum(const Attention& op, int64_t token, int64_t head) { return row(op.log_sums, token)[head]; }
};

#include "device/rows/row-inl.h"

// The copy tells the compiler that no store changes the op.
template <typename T, typename Op>
HWY_NOINLINE void run_items(const Op& given, const Team& team, Range items) {
  const Op op = given;
  for (int64_t item = items.begin; item < items.end; ++item) step<T>(op, team, item);
}

// Sums go over fixed blocks of items and then over the blocks, whatever the number of threads.
template <typename T, typename Op>
void run_op(const Op& op, const Spread& spread, Workspace& workspace) {
  constexpr int64_t kBlockItems = 32;
  const int64_t blocks = ceil_div(spread.rows.rows, kBlockItems);
  const int64_t sums_size = round_up(spread.sums, 16);
  const int64_t notes_size = round_up(spread.notes, 16);
  float* const sums = workspace.floats(blocks * sums_size + omp_get_max_threads() * notes_size);
  parallel_ranges(blocks, spread.bytes / (kF32Bytes * blocks), [&](Range mine) {
    for (int64_t block = mine.begin; block < mine.end; ++block) {
      const Team team{sums + blocks * sums_size + omp_get_thread_num() * notes_size, sums + block * sums_size};
      std::fill_n(team.sums, sums_size, 0.0F);
      run_items<T>(op, team, shard(spread.rows.rows, blocks, block));
    }
  });
  for (int64_t index = 0; index < spread.sums; ++index) {
    float total = 0;
    for (int64_t block = 0; block < blocks; ++block) total += sums[block * sums_size + index];
    conclude<T>(op, index, total);
  }
}

void run_residual(const ResidualOp& op, Workspace& workspace) {
  const Spread spread = spread_of(op);
  with_type(spread.rows, [&]<typename T>(T) HWY_ATTR {
    std::visit([&](const auto& one) { run_op<T>(one, spread, workspace); }, op.op);
  });
}

}  // namespace cinch::device::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cinch::device::cpu {

HWY_EXPORT(run_residual);

void CpuStream::residual(const ResidualOp& op) { HWY_DYNAMIC_DISPATCH(run_residual)(op, workspace_); }

}  // namespace cinch::device::cpu
#endif
