#include "tests/emulator/contract.h"
#include "tests/gpu/ops.h"
#include "tests/support/passes.h"

namespace cinch::test {
namespace {

TEST_P(GpuOps, RopeWithPadding) {
  for (const int64_t size : {2, 12, 30, 58, 64, 134, 180, 1030}) {
    compare(2, [&](Side& side) {
      constexpr int64_t kHeads = 19;
      const Tensor angles = side.packed(3, size);
      const Tensor x = side.activations(6, kHeads * size);
      const Tensor padded = side.result(6, kHeads * round_up(size, 8));
      side.ops().rope({padded, x, angles, kHeads, 13});
      side.ops().rope({side.result(6, x.cols), padded, angles, kHeads, 5, true});
      side.ops().rope({x, x, angles, kHeads, kHeads});
      const Tensor packed = side.activations(6, x.cols);
      side.ops().rope({packed, packed, angles, kHeads, kHeads, false, side.integers(6, 1, {0, 0, 1, 0, 1, 0})});
    });
  }
}

TEST_P(GpuOps, RopeOfTheLargestHead) {
  compare(1, [](Side& side) {
    const Tensor x = side.activations(2, 2 * 8192);
    side.ops().rope({x, x, side.packed(2, 8192), 2, 1});
  });
}

TEST_P(GpuOps, Attention) {
  // Padded sizes of 12, 30, 58, 134 and 180; odd lengths; several tiles; shared keys, whole and unevenly split.
  // The second runs forward by cuDNN and backward by tiles, and the last is its twin that cuDNN takes both ways.
  const std::vector<device::Heads> cases{
      {24, 16, {0, 4}, 1, 0.25F}, {37, 32, {0, 3}, 1, 0.2F},  {300, 8, {0, 2}, 2, 0.3F}, {40, 64, {4, 8}, 2, 0.1F},
      {33, 136, {0, 2}, 1, 0.1F}, {16, 184, {1, 2}, 4, 0.1F}, {19, 8, {2, 7}, 3, 0.5F},  {21, 30, {0, 2}, 1, 0.2F},
      {9, 264, {0, 1}, 1, 0.1F},  {37, 32, {0, 2}, 1, 0.2F}};
  for (const device::Heads& heads : cases) {
    SCOPED_TRACE(testing::Message() << "sequence " << heads.sequence << ", head size " << heads.size);
    compare(3, [&](Side& side) {
      const int64_t tokens = 2 * heads.sequence;
      const device::Attention op{heads, side.activations(tokens, heads.v_cols().end),
                                 side.result(tokens, heads.q_cols().size()), side.packed(tokens, heads.queries.size())};
      side.ignore(op.log_sums);
      side.ops().attend(op);
      const Tensor dqkv = side.result(tokens, op.qkv.cols);
      side.ops().attend_backward(op, dqkv, side.activations(tokens, op.out.cols));
    });
  }
}

// A GPU keeps them as [sequences, H, S], and the CPU as [T, H].
void compare_log_sums_too(Side& side, const device::Attention& op) {
  const Matrix stored = download(side.ops(), op.log_sums);
  const int64_t length = op.heads.sequence;
  Matrix sums = stored;
  for (int64_t t = 0; t < sums.rows && side.on_gpu(); ++t) {
    for (int64_t h = 0; h < sums.cols; ++h)
      sums.at(t, h) = stored.values[(t / length * sums.cols + h) * length + t % length];
  }
  side.ignore(op.log_sums);
  side.packed(sums);
}

void attend_within(Side& side, const device::Heads& heads, const std::vector<int64_t>& lengths) {
  const std::vector<int32_t> positions = positions_of(lengths);
  const int64_t tokens = std::ssize(positions);
  const device::Attention op{heads,
                             side.activations(tokens, heads.v_cols().end),
                             side.result(tokens, heads.q_cols().size()),
                             side.packed(tokens, heads.queries.size()),
                             side.integers(tokens, 1, positions),
                             std::ssize(lengths)};
  side.ops().attend(op);
  const Tensor dqkv = side.result(tokens, op.qkv.cols);
  side.ops().attend_backward(op, dqkv, side.activations(tokens, op.out.cols));
  compare_log_sums_too(side, op);
}

// The queries end a longer run of keys. Their first document starts among those, before them all, or with the queries.
TEST_P(GpuOps, AttentionToEarlierKeys) {
  const std::vector<std::vector<int64_t>> documents{{}, {9, 30, 1, 12}, {60, 10}, {28, 24}};
  for (const device::Heads& heads :
       {device::Heads{24, 16, {0, 4}, 2, 0.25F, 0, 28}, {24, 136, {1, 2}, 1, 0.1F, 29, 28}}) {
    for (const std::vector<int64_t>& lengths : documents) {
      compare(3, [&](Side& side) {
        const int64_t cols = 2 * heads.k_cols().size();
        device::Attention op{.heads = heads,
                             .qkv = side.activations(24, heads.q_cols().size()),
                             .out = side.result(24, heads.q_cols().size()),
                             .log_sums = side.packed(24, heads.queries.size()),
                             .keys = side.activations(52, cols)};
        if (!lengths.empty()) {
          std::vector<int32_t> positions = positions_of(lengths);
          positions.erase(positions.begin(), positions.end() - 24);
          op.positions = side.integers(24, 1, positions);
          op.documents = 1 + std::count(positions.begin() + 1, positions.end(), 0);
        }
        side.ops().attend(op);
        op.dkeys = side.result(52, cols);
        const Tensor dq = side.result(24, op.qkv.cols);
        side.ops().attend_backward(op, dq, side.activations(24, op.out.cols));
        compare_log_sums_too(side, op);
      });
    }
  }
}

TEST_P(GpuOps, AttentionWithinDocuments) {
  // More documents than one call of cuDNN takes; several tiles; a head whose backward pass cuDNN refuses on sm80.
  std::vector<int64_t> many(36, 1);
  many.insert(many.end(), {4, 3, 30, 7});
  compare(3, [&](Side& side) {
    attend_within(side, {40, 16, {0, 4}, 2, 0.25F}, many);
    attend_within(side, {270, 8, {0, 1}, 1, 0.3F}, {100, 1, 160, 9, 270});
    attend_within(side, {12, 144, {2, 4}, 1, 0.1F}, {5, 7, 11, 1});
  });
}

// Shorter and longer than a tile of either back end, with and without documents.
TEST_P(GpuOps, AttentionInWindows) {
  compare(3, [&](Side& side) {
    attend_within(side, {40, 16, {0, 4}, 2, 0.25F, 1}, {40, 40});
    attend_within(side, {280, 8, {0, 1}, 1, 0.3F, 21}, {280});
    attend_within(side, {270, 8, {0, 1}, 1, 0.3F, 101}, {100, 1, 169});
  });
}

TEST_P(GpuOps, AttentionOfLargeHeadsIsTiledOnlyOnAnA100) {
  if (GetParam().dtype != DType::BF16 || !GetParam().aligned || gpu_device() != "emulated" ||
      emulator::setting("CINCH_EMULATED_CUDNN", 1) == 0)
    GTEST_SKIP() << "only aligned bf16 reaches cuDNN, and only the emulated GPU is known";
  const int64_t before = emulated_counts().attentions;
  compare(3, [](Side& side) {
    const device::Attention op{
        {10, 136, {0, 4}, 2, 0.1F}, side.activations(30, 8 * 136), side.result(30, 4 * 136), side.packed(30, 4)};
    side.ignore(op.log_sums);
    side.ops().attend(op);
    const Tensor dqkv = side.result(30, op.qkv.cols);
    side.ops().attend_backward(op, dqkv, side.activations(30, op.out.cols));
    attend_within(side, {12, 192, {0, 2}, 2, 0.1F}, {5, 7, 11, 1});
  });
  // A B200 takes the values in two parts, for each of the three sequences and for all the documents.
  const int backward_calls = emulator::emulated_sm() == 100 ? 2 * 3 + 2 : emulator::emulated_sm() == 90 ? 2 : 0;
  EXPECT_EQ(emulated_counts().attentions - before, 2 + backward_calls);
}

TEST_P(GpuOps, ALargeWorkspaceMeansFewerDocumentsPerCall) {
  if (GetParam().dtype != DType::BF16 || !GetParam().aligned) GTEST_SKIP() << "only aligned bf16 reaches cuDNN";
  compare(3, [](Side& side) { attend_within(side, {3000, 8, {0, 1}, 1, 0.3F}, std::vector<int64_t>(15, 200)); });
}

TEST_P(GpuOps, AttendingToACache) {
  // One key; more than a block of them; a head of more packs than threads; unevenly split groups.
  const std::vector<std::pair<device::Heads, int64_t>> cases{{{1, 16, {0, 2}, 1, 0.25F}, 1},
                                                             {{3, 30, {0, 4}, 2, 0.2F}, 258},
                                                             {{2, 300, {0, 1}, 1, 0.1F}, 9},
                                                             {{9, 8, {2, 7}, 3, 0.5F}, 40}};
  for (const auto& one : cases) {
    compare(1, [&](Side& side) {
      const auto& [heads, keys] = one;
      // Two sequences, of which the second has only its latest tokens, and lies first.
      const int64_t tokens = 2 * heads.sequence;
      std::vector<int32_t> positions(tokens), rows(tokens);
      for (int64_t t = 0; t < heads.sequence; ++t) {
        positions[t] = static_cast<int32_t>(keys - heads.sequence + t);
        rows[t] = static_cast<int32_t>(keys + t);
        positions[heads.sequence + t] = rows[heads.sequence + t] = static_cast<int32_t>(t);
      }
      const device::Attention op{.heads = heads,
                                 .qkv = side.activations(tokens, heads.v_cols().end),
                                 .out = side.result(tokens, heads.q_cols().size()),
                                 .log_sums = side.packed(tokens, heads.queries.size()),
                                 .positions = side.integers(tokens, 1, positions),
                                 .cache = side.activations(keys + heads.sequence, 2 * heads.k_cols().size()),
                                 .cache_rows = side.integers(tokens, 1, rows)};
      side.ops().attend(op);
      compare_log_sums_too(side, op);
    });
  }
}

}  // namespace
}  // namespace cinch::test
