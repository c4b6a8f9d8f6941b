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

Matrix gradient_of(const Rig& rig, const Parameter* parameter, int step) {
  const Box whole = parameter->shape.whole();
  return Matrix::random(whole.rows.size(), whole.cols.size(), 10 * (parameter - rig.plan.parameters.data()) + step);
}

void update_on_given_gradients(Rig& rig, int step) {
  for (const optim::Trainable& part : rig.trainer.optimizer().parts())
    upload(rig.device.backend->stream(), part.gradient, box_of(gradient_of(rig, part.parameter, step), part.box));
  EXPECT_FALSE(rig.trainer.update().skipped);
}

Tensors masters_of(const Rig& one) {
  const optim::Optimizer& optimizer = one.trainer.optimizer();
  Tensors masters;
  for (size_t index = 0; index < optimizer.parts().size(); ++index) {
    const optim::Trainable& part = optimizer.parts()[index];
    Matrix& whole = masters[part.parameter->shape.name];
    const Matrix rows = one.download(optimizer.master(index));
    whole.rows += rows.rows;
    whole.cols = rows.cols;
    whole.values.insert(whole.values.end(), rows.values.begin(), rows.values.end());
  }
  return masters;
}

void expect_zero_padding(const Rig& rig) {
  for (const optim::Trainable& part : rig.trainer.optimizer().parts()) {
    const Matrix padded = rig.download(device::Tensor::packed(part.weight.data, 1, part.values, part.weight.dtype));
    EXPECT_EQ(padded.norm(), rig.download(part.weight).norm()) << part.parameter->shape.name;
  }
}

// In bf16 the one rank runs on the same device, and the tolerance is T22's.
void expect_muon_matches(int ranks, Overrides recipe, const Overrides& layout, bool in_bf16 = false) {
  recipe = recipe + Overrides{"optimizer={kind: muon, lr: 0.02}"};
  if (in_bf16) recipe = recipe + from_command_line() + Overrides{"train.precision=bf16"};
  const auto test = [&](Rig& rig, const Scratch& scratch) {
    EXPECT_EQ(rig.device.backend->allocated_bytes(),
              parallel::rank_bytes(rig.plan)[rig.world.rank()] + device::kF32Bytes);
    Rig one(tiny_run(scratch, recipe));
    const Tensors before = masters_of(one);
    for (int step = 0; step < 2; ++step) {
      for (Rig* each : {&rig, &one}) update_on_given_gradients(*each, step);
    }
    const Tensors after = masters_of(one);
    const optim::Optimizer& optimizer = rig.trainer.optimizer();
    for (size_t index = 0; index < optimizer.parts().size(); ++index) {
      const std::string& name = optimizer.parts()[index].parameter->shape.name;
      const Matrix error =
          rig.download(optimizer.master(index)) + -1 * box_of(after.at(name), optimizer.parts()[index].box);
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
             const auto& parts = rig.trainer.optimizer().parts();
             const auto hidden = std::find_if(parts.begin(), parts.end(),
                                              [](const auto& part) { return part.parameter->hidden_matrices > 0; });
             if (rig.world.rank() == 3) rig.fill(hidden->gradient.view({{0, 1}, {0, 1}}), INFINITY);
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
    for (const optim::Trainable& part : rig.trainer.optimizer().parts()) {
      if (part.parameter->shape.dims != std::vector<int64_t>{256, 64}) continue;
      const Matrix wanted = box_of(orthogonalized(gradient_of(rig, part.parameter, 0)), part.box);
      EXPECT_LT(relative_error(rig.download(part.gradient), wanted), 1e-5);
      shards += part.box.rows.size() == 64 ? 1 : 0;
    }
    EXPECT_EQ(shards, 20);
  });
}

}  // namespace
}  // namespace cinch::test
