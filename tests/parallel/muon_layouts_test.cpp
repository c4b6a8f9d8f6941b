// A tiny model's gradients have low rank, and the iteration would stretch the rounding of their sums. So the updates
// are compared on gradients that are filled in, and a real step then shows that the owners get theirs.
#include <cmath>

#include "tests/parallel/on_ranks.h"
#include "tests/support/designs.h"
#include "tests/support/muon.h"
#include "tests/support/transfer.h"

namespace cinch::test {
namespace {

Matrix box_of(const Matrix& whole, const Box& box) {
  return whole.columns(box.cols).transposed().columns(box.rows).transposed();
}

Matrix gradient_of(const Rig& rig, const parallel::Block& block, int step) {
  const Box whole = rig.parameter_of(block).shape.whole();
  return Matrix::random(whole.rows.size(), whole.cols.size(), 10 * block.parameter + step);
}

void update_on_given_gradients(Rig& rig, int step) {
  for (const parallel::Block& block : rig.blocks())
    upload(rig.device.backend->stream(), rig.executor().gradient(block),
           box_of(gradient_of(rig, block, step), block.box));
  EXPECT_FALSE(rig.trainer.update().skipped);
}

void expect_zero_padding(const Rig& rig) {
  std::map<int, double> squares;  // By share.
  for (const parallel::Block& block : rig.blocks()) {
    const device::Tensor weights = rig.executor().weights(block);
    const int64_t bytes = device::size_of(weights.dtype);
    const Range updated = rig.executor().share_of(block).updated;
    if (!squares.contains(block.share)) {
      std::byte* first = weights.data - (block.offset - updated.begin) * bytes;
      squares[block.share] =
          std::pow(rig.download(device::Tensor::packed(first, 1, updated.size(), weights.dtype)).norm(), 2);
    }
    squares[block.share] -= std::pow(rig.download(weights).norm(), 2);
  }
  for (const auto& [share, of_padding] : squares) EXPECT_NEAR(of_padding, 0, 1e-9) << share;
}

// In bf16 the one rank runs on the same device, and the tolerance is T22's.
void expect_muon_matches(int ranks, Overrides recipe, const Overrides& layout, bool in_bf16 = false) {
  recipe = recipe + Overrides{"optimizer={kind: muon, lr: 0.02}"};
  if (in_bf16) recipe = recipe + from_command_line() + Overrides{"train.precision=bf16"};
  const auto test = [&](Rig& rig, const Scratch& scratch) {
    EXPECT_EQ(rig.tensor_bytes(), parallel::rank_bytes(rig.plan)[rig.world.rank()]);
    Rig one(tiny_run(scratch, recipe));
    const Tensors before = one.whole(parallel::kStates);
    for (int step = 0; step < 2; ++step) {
      for (Rig* each : {&rig, &one}) update_on_given_gradients(*each, step);
    }
    const Tensors after = one.whole(parallel::kStates);
    for (const parallel::Block& block : rig.blocks()) {
      const std::string& name = rig.name_of(block);
      const Matrix error = rig.download(rig.executor().master(block)) + -1 * box_of(after.at(name), block.box);
      const double change = (after.at(name) + -1 * before.at(name)).norm();
      EXPECT_LE(error.norm(), (in_bf16 ? 0.03 : kIterationError) * change + 0x1p-22 * after.at(name).norm()) << name;
    }
    expect_copies_identical(rig);
    in_bf16 ? static_cast<void>(rig.step()) : expect_same_step(rig, one);
    expect_copies_identical(rig);
    expect_zero_padding(rig);
  };
  // on_ranks() would put the command line's precision last.
  const Overrides given = std::exchange(from_command_line(), in_bf16 ? Overrides{} : from_command_line());
  on_ranks(ranks, recipe + layout, test);
  from_command_line() = given;
}

// These have repeated key/value heads, tied embeddings, experts, projections and unsharded optimizers.
TEST(MuonLayouts, DrawnLayoutsMatchOneRank) {
  for (uint64_t seed = 7000; seed < (is_emulated() ? 7002 : 7024); ++seed) {
    const DrawnRun drawn = draw_run(seed, kRanks);
    if (drawn.refusal.empty()) expect_muon_matches(drawn.ranks, drawn.recipe, drawn.layout);
  }
}

// MoDA stacks two matrices in one tensor, and the others have routing tensors that are left to AdamW.
TEST(MuonLayouts, EveryDesignMatchesOneRank) {
  if (is_emulated()) GTEST_SKIP() << "too slow on the emulated device";
  for (const Overrides& design : design_recipes()) {
    const Scratch scratch;
    expect_muon_matches(8, scrambled(scratch, design), {"parallel.tensor=[3, 1]"});
  }
}

TEST(MuonLayouts, UnevenExpertsWithAndWithoutAShardedOptimizer) {
  const Overrides recipe{"model.layers=2",
                         "model.widths=[24, 8]",
                         "model.kv_heads=1",
                         "model.mlp_ratio=null",
                         "model.moe={experts: 3, top_k: 2, inner: 19}",
                         "train.micro_batch=1",
                         "train.batch=4"};
  for (const char* sharded : {"parallel.shard_optimizer=true", "parallel.shard_optimizer=false"}) {
    // In bf16, each share of an expert is padded.
    expect_muon_matches(is_emulated() ? 4 : 8, recipe,
                        {"parallel.tensor=2", "parallel.pipeline=1", "parallel.expert=2", sharded}, is_emulated());
  }
}

TEST(MuonLayouts, OneInfiniteGradientChangesNothingAnywhere) {
  on_ranks(4, {"optimizer.kind=muon", "parallel.tensor=2", "parallel.pipeline=1"},
           [](Rig& rig, const Scratch& /*scratch*/) {
             const auto states = [&] {
               std::vector<std::vector<double>> all;
               for (const train::Trainer::State& state : rig.trainer.owned_states())
                 all.push_back(rig.download(state.values).values);
               return all;
             };
             rig.step();
             const auto before = states();
             rig.trainer.compute_gradients();
             const auto hidden = std::ranges::find_if(
                 rig.blocks(), [&](const auto& block) { return rig.parameter_of(block).hidden_matrices > 0; });
             if (rig.world.rank() == 3) rig.fill(rig.executor().gradient(*hidden).view({{0, 1}, {0, 1}}), INFINITY);
             EXPECT_TRUE(rig.trainer.update().skipped);
             EXPECT_EQ(states(), before);
             EXPECT_FALSE(rig.step().skipped);
           });
}

// Ten layers have twenty matrices of 256 by 64, of which each rank holds 64 rows. The update leaves the iteration's
// result in the place of the gradient. The tolerance is the check's own for f32.
TEST(MuonLayouts, T22GatheredRowShardsGiveTheWholeMatrixsResult) {
  if (is_emulated()) GTEST_SKIP() << "too slow on the emulated device";
  const Overrides recipe{"model.widths=null", "model.width=64",      "model.layers=10",
                         "model.mlp_ratio=4", "optimizer.kind=muon", "parallel.tensor=4"};
  on_ranks(4, recipe, [](Rig& rig, const Scratch& /*scratch*/) {
    update_on_given_gradients(rig, 0);
    int shards = 0;
    for (const parallel::Block& block : rig.blocks()) {
      if (rig.parameter_of(block).shape.dims != std::vector<int64_t>{256, 64}) continue;
      const Matrix wanted = box_of(orthogonalized(gradient_of(rig, block, 0)), block.box);
      EXPECT_LT(relative_error(rig.download(rig.executor().gradient(block)), wanted), 1e-5);
      shards += block.box.rows.size() == 64 ? 1 : 0;
    }
    EXPECT_EQ(shards, 20);
  });
}

}  // namespace
}  // namespace cinch::test
