// Runs under mpirun. Every rank trains the one-rank run too, and compares its own blocks with that.
// Arguments of the form key=value reach the many-rank runs, which is how they run on a GPU.
// Checks must not return early, or the other ranks would be left waiting.
#include <cmath>

#include "core/text.h"
#include "distributed/mpi/world.h"
#include "tests/support/runs.h"
#include "tests/support/transfer.h"

namespace cinch::test {
namespace {

constexpr int kRanks = 8;
// Layouts differ only in the order of their f32 sums, but a change of 6e-8 grows through up to 5 layers, twice.
constexpr double kTolerance = 5e-5;

Overrides& from_command_line() {
  static Overrides overrides;
  return overrides;
}

// Runs `test` on the first ranks, with unbuffered, blocking exchanges unless `strict` is false.
void on_ranks(int ranks, const Overrides& overrides, const std::function<void(Rig&, const Scratch&)>& test,
              bool strict = true) {
  SCOPED_TRACE(fmt::format("{} ranks, {}", ranks, join(overrides, " ")));
  const std::unique_ptr<distributed::World> world = distributed::mpi::first_ranks(ranks, strict);
  if (world == nullptr) return;
  const Scratch scratch;
  Rig rig(tiny_run(scratch, overrides + from_command_line()), world.get());
  test(rig, scratch);
}

Matrix box_of(const Tensors& tensors, const optim::Trainable& part) {
  return tensors.at(part.parameter->shape.name).columns(part.box.cols).transposed().columns(part.box.rows).transposed();
}

void expect_copies_identical(const Rig& rig) {
  for (const parallel::Block& block : rig.plan.blocks) {
    if (block.holders < 0) continue;
    const bool holds = rig.plan.groups.contains(block.holders, rig.world.rank());
    const std::string own =
        holds ? bytes_of(rig.download(rig.trainer.executor().block(block, parallel::kWeights)).values) : "";
    const std::string owners = rig.world.all_gather(own)[block.owner];
    EXPECT_TRUE(!holds || own == owners) << rig.plan.parameters[block.parameter].shape.name;
  }
}

void expect_same_step(Rig& rig, Rig& one) {
  rig.trainer.compute_gradients();
  rig.device.backend->stream().finish();
  one.trainer.compute_gradients();
  const Tensors gradients = one.whole(parallel::kGradients);
  for (const optim::Trainable& part : rig.trainer.optimizer().parts()) {
    const double error = (rig.download(part.gradient) + -1 * box_of(gradients, part)).norm();
    EXPECT_LE(error, kTolerance * gradients.at(part.parameter->shape.name).norm()) << part.parameter->shape.name;
  }
  const train::StepResult got = rig.trainer.update();
  const train::StepResult wanted = one.trainer.update();
  EXPECT_NEAR(got.loss / wanted.loss, 1, kTolerance);
  EXPECT_NEAR(got.grad_norm / wanted.grad_norm, 1, kTolerance);
}

// Compares the updates, and then takes over the one rank's weights. Otherwise the next step would measure how sharply
// the gradient depends on the weights, and not the layout.
void expect_same_update(const Rig& rig, const Tensors& before, const Tensors& after) {
  for (const parallel::Block& block : rig.plan.blocks) {
    if (block.owner != rig.world.rank() && !rig.plan.groups.contains(block.holders, rig.world.rank())) continue;
    const optim::Trainable part{&rig.plan.parameters[block.parameter], block.box,
                                rig.trainer.executor().block(block, parallel::kWeights)};
    const std::string& name = part.parameter->shape.name;
    const double allowed =
        kTolerance * (after.at(name) + -1 * before.at(name)).norm() + 0x1p-23 * after.at(name).norm();
    EXPECT_LE((rig.download(part.weight) + -1 * box_of(after, part)).norm(), allowed) << name;
    upload(rig.device.backend->stream(), part.weight, box_of(after, part));
  }
}

// Initial weights bit for bit; then loss, norm, every gradient and update, and the validation loss, to rounding.
void expect_matches_one_rank(int ranks, Overrides recipe, const Overrides& layout, bool strict = true) {
  // Adam would turn rounding in a tiny gradient into a whole step.
  recipe = recipe +
           Overrides{"optimizer={kind: sgd, lr: 0.05, momentum: 0.9}", "data.split=0.2", "train.valid_sequences=23"};
  const auto test = [&](Rig& rig, const Scratch& scratch) {
    Rig one(tiny_run(scratch, recipe));
    const Tensors weights = one.whole(parallel::kWeights);
    EXPECT_EQ(rig.plan.parameter_count(), one.plan.parameter_count());
    for (const optim::Trainable& part : rig.trainer.optimizer().parts()) {
      EXPECT_EQ(rig.download(part.weight).values, box_of(weights, part).values) << part.parameter->shape.name;
    }
    expect_same_step(rig, one);
    expect_same_update(rig, weights, one.whole(parallel::kWeights));
    EXPECT_NEAR(rig.trainer.validate() / one.trainer.validate(), 1, kTolerance);
    expect_same_step(rig, one);
    expect_copies_identical(rig);
  };
  on_ranks(ranks, recipe + layout, test, strict);
}

std::vector<double> owned_state(const Rig& rig) {
  std::vector<double> values;
  const optim::Optimizer& optimizer = rig.trainer.optimizer();
  for (size_t part = 0; part < optimizer.parts().size(); ++part) {
    for (const device::Tensor& tensor :
         {optimizer.parts()[part].weight, optimizer.state(part, 0), optimizer.state(part, 1)}) {
      const Matrix matrix = rig.download(tensor);
      values.insert(values.end(), matrix.values.begin(), matrix.values.end());
    }
  }
  return values;
}

TEST(Layouts, ClippingUsesTheNormOverAllStages) {
  on_ranks(2, {"parallel.pipeline=2", "optimizer={kind: sgd, lr: 1, clip: 1}"},
           [](Rig& rig, const Scratch& /*scratch*/) {
             const optim::Trainable& part = rig.trainer.optimizer().parts().front();
             const Box element{{0, 1}, {0, 1}};
             const float own_norm = rig.world.rank() == 0 ? 3 : 4;
             rig.fill(part.gradient.view(element), own_norm);
             rig.fill(part.weight.view(element), 0);
             EXPECT_EQ(rig.trainer.update().grad_norm, 5);
             EXPECT_NEAR(rig.download(part.weight.view(element)).at(0, 0), -0.2 * own_norm, 1e-6);
           });
}

TEST(Layouts, ReplicatedWeightsCountOnceAtEveryTensorDegree) {
  for (const int degree : {2, 3, 4}) {
    expect_matches_one_rank(degree, {"model.expand=project", "model.kv_heads=2"},
                            {fmt::format("parallel.tensor={}", degree)});
  }
}

TEST(Layouts, ReplicasAndStagesStartFromTheSameSeed) {
  expect_matches_one_rank(2, {}, {});
  expect_matches_one_rank(2, {}, {"parallel.pipeline=2"});
}

TEST(Layouts, TiedEmbeddingsUnderPipelineAndShardedOptimizer) {
  expect_matches_one_rank(4, {"model.tie_embeddings=true"}, {"parallel.pipeline=2"});
}

TEST(Layouts, TiedAndReplicatedCopiesStayBitIdentical) {
  for (const auto& [ranks, degree] : {std::pair(4, 1), std::pair(8, 2)}) {
    const Overrides layout{"model.tie_embeddings=true", "parallel.pipeline=2",
                           fmt::format("parallel.tensor={}", degree)};
    const auto test = [](Rig& rig, const Scratch& /*scratch*/) {
      for (int step = 0; step < 10; ++step) {
        rig.step();
        expect_copies_identical(rig);
      }
    };
    on_ranks(ranks, layout, test, false);
  }
}

TEST(Layouts, OneInfiniteGradientMakesAllRanksSkip) {
  on_ranks(4, {"parallel.pipeline=2"}, [](Rig& rig, const Scratch& /*scratch*/) {
    for (int step = 1; step <= 4; ++step) rig.step();
    const std::vector<double> before = owned_state(rig);
    rig.trainer.compute_gradients();
    if (rig.world.rank() == 3) {
      rig.fill(rig.trainer.optimizer().parts().back().gradient.view({{0, 1}, {0, 1}}), INFINITY);
    }
    EXPECT_TRUE(rig.trainer.update().skipped);
    EXPECT_EQ(owned_state(rig), before);
    EXPECT_EQ(rig.trainer.position(), (io::Position{5, 4, 1, 40, 280}));
    EXPECT_FALSE(rig.step().skipped);
    EXPECT_EQ(rig.trainer.position().skipped_in_a_row, 0);
  });
}

TEST(Layouts, FourStagesTakeAnyNumberOfMicroBatches) {
  for (int count = 1; count <= 9; ++count) {
    expect_matches_one_rank(4, {fmt::format("train.batch={}", count)}, {"parallel.pipeline=4"});
  }
}

TEST(Layouts, EmbeddingAndHeadAloneAndFewerTokensThanRanks) {
  expect_matches_one_rank(3, {}, {"parallel.partition=[0, 4]"});
  expect_matches_one_rank(7, {"data.sequence=2"}, {"parallel.tensor=[4, 3]"});
}

// Large enough that MPI cannot send eagerly, and that buffers are padded.
TEST(Layouts, LargeMessages) {
  const Overrides recipe{"model.width=128",
                         "model.widths=[256, 64, 64, 256]",
                         "model.scaling.init_std=0.05",
                         "model.vocab=500",
                         "data.sequence=40",
                         "train.batch=6"};
  expect_matches_one_rank(6, recipe, {"parallel.tensor=[2, 1]"}, false);
}

TEST(Layouts, DrawnLayoutsMatchOneRank) {
  for (uint64_t seed = 0; seed < 60; ++seed) {
    const DrawnRun drawn = draw_run(seed, kRanks);
    expect_matches_one_rank(drawn.ranks, drawn.recipe, drawn.layout, seed % 3 != 0);
  }
}

TEST(Layouts, AnErrorOnOneRankReachesAll) {
  on_ranks(3, {}, [](Rig& rig, const Scratch& /*scratch*/) {
    const auto fail_on_last = [&] {
      if (rig.world.rank() == 2) throw InputError("no such file");
    };
    EXPECT_TRUE(refuses([&] { distributed::together(rig.world, fail_on_last); }, {"on rank 2: no such file"}));
  });
}

}  // namespace
}  // namespace cinch::test

int main(int argc, char** argv) {
  const std::unique_ptr<cinch::distributed::World> world = cinch::distributed::join_world();
  if (world->size() != cinch::test::kRanks) {
    std::fprintf(stderr, "run these tests on %d ranks\n", cinch::test::kRanks);
    return 1;
  }
  testing::InitGoogleTest(&argc, argv);
  cinch::test::from_command_line().assign(argv + 1, argv + argc);
  // A rank that leaves a test by an exception must end the job, not go on to the next test alone.
  GTEST_FLAG_SET(catch_exceptions, false);
  return RUN_ALL_TESTS();
}
