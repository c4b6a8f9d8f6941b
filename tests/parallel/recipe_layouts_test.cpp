// Frozen tensors, a batch that ramps, the layers' norms and tasks, against one rank.
#include <cmath>
#include <numeric>

#include "tests/parallel/on_ranks.h"
#include "tests/support/designs.h"
#include "train/tasks/rows.h"

namespace cinch::test {
namespace {

// As for any other layout.
constexpr double kRecipeTolerance = 5e-5;

Matrix block_in(const Rig& rig, const Tensors& tensors, const parallel::Block& block) {
  return tensors.at(rig.name_of(block)).columns(block.box.cols).transposed().columns(block.box.rows).transposed();
}

// `plain` freezes nothing, and has the ramp's first batch for its whole.
void expect_plain_gradients(Rig& rig, Rig& plain) {
  plain.trainer.compute_gradients();
  const Tensors gradients = plain.whole(parallel::kGradients);
  double squares = 0;
  for (const auto& [name, gradient] : gradients)
    squares += rig.run.optimizer.tensors.freezes(name) ? 0 : std::pow(gradient.norm(), 2);
  rig.trainer.compute_gradients();
  rig.device.backend->stream().finish();
  for (const parallel::Block& block : rig.blocks()) {
    if (rig.run.optimizer.freezes(rig.parameter_of(block))) continue;
    EXPECT_LE((rig.download(rig.executor().gradient(block)) + -1 * block_in(rig, gradients, block)).norm(),
              kRecipeTolerance * std::sqrt(squares))
        << rig.name_of(block);
  }
  EXPECT_NEAR(rig.trainer.update().grad_norm / std::sqrt(squares), 1, kRecipeTolerance);
}

void expect_same_metrics(const io::StepMetrics& got, const io::StepMetrics& wanted) {
  EXPECT_EQ(got.tokens, wanted.tokens);
  EXPECT_NEAR(got.loss / wanted.loss, 1, kRecipeTolerance);
  EXPECT_NEAR(got.grad_norm / wanted.grad_norm, 1, kRecipeTolerance);
  if (wanted.experts) {
    EXPECT_NEAR(got.experts->aux_loss / wanted.experts->aux_loss, 1, kRecipeTolerance);
  }
  EXPECT_EQ(got.norms.size(), wanted.norms.size());
  for (size_t i = 0; i < std::min(got.norms.size(), wanted.norms.size()); ++i) {
    const auto& [key, norm] = wanted.norms[i];
    EXPECT_NEAR(got.norms[i].second, norm, kRecipeTolerance * (key.starts_with("grad") ? wanted.grad_norm : norm))
        << key;
  }
}

// Of five rows, each with a second document.
double packed_loss(Rig& rig) {
  const auto fill = [](int64_t index, const train::PackedRow& row) {
    std::iota(row.tokens.begin(), row.tokens.end(), index);
    std::iota(row.targets.begin(), row.targets.end(), index + 1);
    std::iota(row.positions.begin() + std::ssize(row.positions) / 2, row.positions.end(), 0);
  };
  std::vector<double> sum(1);
  const auto take = [&](int64_t /*index*/, const train::PackedRow& /*row*/, std::span<const float> losses) {
    sum[0] = std::accumulate(losses.begin(), losses.end(), sum[0]);
  };
  ProgressBar silent(nullptr, "", 0);
  rig.trainer.executor().score_documents(true);
  train::score_rows(rig.trainer.executor(), rig.world, 5, fill, take, silent);
  rig.trainer.executor().score_documents(false);
  distributed::sum_over_ranks(rig.world, sum);
  return sum[0];
}

void expect_recipe_matches(int ranks, Overrides model, const Overrides& layout, const std::string& frozen,
                           int64_t first_batch) {
  model = model + Overrides{"optimizer={kind: sgd, lr: 0.01, momentum: 0.9, weight_decay: 0.1}"};
  const Overrides recipe = model + Overrides{"optimizer.freeze=" + frozen, "log.norms=1", "train.tasks=unread.jsonl",
                                             fmt::format("train.ramp={{batch: {}, steps: 2}}", first_batch)};
  on_ranks(ranks, recipe + layout, [&](Rig& rig, const Scratch& scratch) {
    Rig plain(tiny_run(scratch, model + Overrides{fmt::format("train.batch={}", first_batch)}));
    Rig with_documents(tiny_run(scratch, model + Overrides{"data.documents=true", "data.eos=3"}));
    Rig one(tiny_run(scratch, recipe));
    const Tensors initial = one.whole(parallel::kWeights);
    expect_plain_gradients(rig, plain);
    one.step();
    EXPECT_NEAR(packed_loss(rig) / packed_loss(one), 1, kRecipeTolerance);
    for (int step = 0; step < 2; ++step) {
      const io::StepMetrics got = rig.step();
      expect_same_metrics(got, one.step());
    }
    for (const parallel::Block& block : rig.blocks()) {
      if (!rig.run.optimizer.freezes(rig.parameter_of(block))) continue;
      EXPECT_EQ(rig.download(rig.executor().weights(block)).values, block_in(rig, initial, block).values)
          << rig.name_of(block);
    }
    expect_copies_identical(rig);
    rig.trainer.initialize();
    EXPECT_NEAR(packed_loss(rig) / packed_loss(with_documents), 1, kRecipeTolerance);
  });
}

TEST(RecipeLayouts, DrawnOnesMatchOneRank) {
  const Overrides frozen{R"([model.embed_tokens.weight, "model.layers.0.*"])", R"(["*", "!*norm*"])",
                         R"(["*q_proj*", "*norm*", "*down_proj*"])", R"(["*.layers.*.[0v]*"])"};
  for (uint64_t seed = 0; seed < (is_emulated() ? 4 : 16); ++seed) {
    const DrawnRun drawn = draw_run(seed, kRanks);
    if (!drawn.refusal.empty()) continue;
    // The least that the layout can take, which leaves some replicas idle.
    const parallel::Layout layout = plan_of("", drawn.recipe + drawn.layout, drawn.ranks).layout;
    expect_recipe_matches(drawn.ranks, drawn.recipe, drawn.layout, frozen[seed % frozen.size()],
                          layout.micro_batch * layout.lockstep() / layout.context);
  }
}

// The embedding's gradient passes through every kernel that would have given a weight's too.
TEST(RecipeLayouts, EveryDesignKindAndOptionPassesGradientsThroughFrozenLayers) {
  for (const auto& recipes : {design_recipes(), kind_recipes(), option_recipes()}) {
    for (size_t index = 0; index < recipes.size(); index += is_emulated() ? 4 : 1) {
      const Scratch scratch;
      expect_recipe_matches(3, scrambled(scratch, recipes[index] + Overrides{"train.batch=4"}),
                            {"parallel.tensor=[2, 1]", "parallel.sequence=true"},
                            R"(["*", "!model.embed_tokens.weight"])", 2);
    }
  }
}

}  // namespace
}  // namespace cinch::test
