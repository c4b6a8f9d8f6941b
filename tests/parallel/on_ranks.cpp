#include "tests/parallel/on_ranks.h"

#include <mpi.h>

#include <chrono>
#include <cmath>
#include <thread>

#include "core/text.h"
#include "distributed/mpi/world.h"
#include "tests/support/designs.h"
#include "tests/support/transfer.h"

namespace cinch::test {
namespace {

// Layouts differ only in the order of their f32 sums, but a change of 6e-8 grows through up to 5 layers, twice.
constexpr double kTolerance = 5e-5;

Matrix box_of(const Rig& rig, const Tensors& tensors, const parallel::Block& block) {
  return tensors.at(rig.name_of(block)).columns(block.box.cols).transposed().columns(block.box.rows).transposed();
}

// The size of what a query's or key's gradient is summed from, and zero for other tensors. That gradient sums
// scale p (dout . v - dout . out) times the other of the two. In a short sequence the two dot products all but cancel,
// but the errors that v brings from earlier layers do not. The values' gradient sums p dout over the same tokens, and
// normed inputs make a projection as large as its rows.
double size_of_score_terms(const model::ModelSettings& model, const Tensors& weights, const Tensors& gradients,
                           const std::string& name) {
  for (int64_t layer = 0; layer < model.layers(); ++layer) {
    const auto of = [&](char kind) { return fmt::format("model.layers.{}.self_attn.{}_proj.weight", layer, kind); };
    if (name != of('q') && name != of('k')) continue;
    const auto rms = [&](char kind) { return weights.at(of(kind)).norm() / std::sqrt(weights.at(of(kind)).rows); };
    const int64_t size = model.head_sizes[layer];
    return gradients.at(of('v')).norm() * rms('v') * model.scaling.score_scale(size) * std::sqrt(size) *
           rms(name == of('q') ? 'k' : 'q');
  }
  return 0;
}

// Compares the updates, and then takes over the one rank's weights. Otherwise the next step would measure how sharply
// the gradient depends on the weights, and not the layout.
void expect_same_update(const Rig& rig, const Tensors& before, const Tensors& after) {
  for (const parallel::Block& block : rig.blocks()) {
    const std::string& name = rig.name_of(block);
    const double allowed =
        kTolerance * (after.at(name) + -1 * before.at(name)).norm() + 0x1p-23 * after.at(name).norm();
    EXPECT_LE((rig.download(rig.executor().weights(block)) + -1 * box_of(rig, after, block)).norm(), allowed) << name;
    upload(rig.device.backend->stream(), rig.executor().weights(block), box_of(rig, after, block));
  }
}

// MPI waits by spinning, and the ranks that a test leaves out would take the cores from those that it uses.
void sleeping_barrier() {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &request);
  for (int done = 0; done == 0; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    MPI_Test(&request, &done, MPI_STATUS_IGNORE);
  }
}

}  // namespace

Overrides& from_command_line() {
  static Overrides overrides;
  return overrides;
}

void on_ranks(int ranks, const Overrides& overrides, const std::function<void(Rig&, const Scratch&)>& test,
              bool strict) {
  SCOPED_TRACE(fmt::format("{} ranks, {}", ranks, join(overrides, " ")));
  sleeping_barrier();
  const std::unique_ptr<distributed::World> world = distributed::mpi::first_ranks(ranks, strict);
  if (world == nullptr) return;
  const Scratch scratch;
  Rig rig(tiny_run(scratch, overrides + from_command_line()), world.get());
  test(rig, scratch);
}

void expect_copies_identical(Rig& rig) {
  struct Value {
    int parameter = 0;
    int64_t row = 0;
    int64_t col = 0;
    double weight = 0;
  };
  rig.trainer.executor().evaluate(0);  // Which first gathers the weights.
  std::vector<Value> own;
  for (const parallel::Block& block : blocks_of(rig.plan, rig.executor().rank_plan().shares, &parallel::Share::kept)) {
    const Matrix kept = rig.download(rig.executor().weights(block));
    for (int64_t i = 0; i < block.box.size(); ++i) {
      own.push_back({block.parameter, block.box.rows.begin + i / kept.cols, block.box.cols.begin + i % kept.cols,
                     kept.values[i]});
    }
  }
  rig.device.backend->stream().finish();
  const std::vector<std::vector<Value>> all = all_gather(rig.world, own);
  if (rig.world.rank() > 0) return;
  std::map<std::tuple<int, int64_t, int64_t>, double> known;
  for (const std::vector<Value>& values : all) {
    for (const auto& [parameter, row, col, weight] : values) {
      ASSERT_EQ(known.try_emplace({parameter, row, col}, weight).first->second, weight)
          << rig.plan.parameters[parameter].shape.name;
    }
  }
  EXPECT_EQ(std::ssize(known), rig.plan.parameter_count());
}

void expect_same_step(Rig& rig, Rig& one) {
  rig.trainer.compute_gradients();
  rig.device.backend->stream().finish();
  one.trainer.compute_gradients();
  const Tensors gradients = one.whole(parallel::kGradients);
  const Tensors weights = one.whole(parallel::kWeights);
  for (const parallel::Block& block : rig.blocks()) {
    const double error = (rig.download(rig.executor().gradient(block)) + -1 * box_of(rig, gradients, block)).norm();
    const std::string& name = rig.name_of(block);
    const double size =
        std::max(size_of_gradient(gradients, name), size_of_score_terms(one.plan.model, weights, gradients, name));
    EXPECT_LE(error, kTolerance * size) << name;
  }
  const io::StepMetrics got = rig.trainer.update();
  const io::StepMetrics wanted = one.trainer.update();
  EXPECT_NEAR(got.loss / wanted.loss, 1, kTolerance);
  EXPECT_NEAR(got.grad_norm / wanted.grad_norm, 1, kTolerance);
  if (!wanted.experts) return;
  EXPECT_NEAR(got.experts->aux_loss / wanted.experts->aux_loss, 1, kTolerance);
  EXPECT_NEAR(got.experts->router_entropy, wanted.experts->router_entropy, kTolerance);
  EXPECT_EQ(got.experts->load, wanted.experts->load);
}

void expect_matches_one_rank(int ranks, Overrides recipe, const Overrides& layout, bool strict) {
  // Adam would turn rounding in a tiny gradient into a whole step.
  recipe = recipe +
           Overrides{"optimizer={kind: sgd, lr: 0.05, momentum: 0.9}", "data.split=0.2", "train.valid_sequences=23"};
  const auto test = [&](Rig& rig, const Scratch& scratch) {
    Rig one(tiny_run(scratch, recipe));
    const Tensors weights = one.whole(parallel::kWeights);
    EXPECT_EQ(rig.plan.parameter_count(), one.plan.parameter_count());
    for (const parallel::Block& block : rig.blocks()) {
      EXPECT_EQ(rig.download(rig.executor().weights(block)).values, box_of(rig, weights, block).values)
          << rig.name_of(block);
    }
    expect_same_step(rig, one);
    expect_same_update(rig, weights, one.whole(parallel::kWeights));
    EXPECT_NEAR(rig.trainer.validate() / one.trainer.validate(), 1, kTolerance);
    expect_same_step(rig, one);
    expect_copies_identical(rig);
  };
  on_ranks(ranks, recipe + layout, test, strict);
}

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
