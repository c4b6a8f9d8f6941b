// tests/peer holds what these options compute to `transformers`, where it has them.
#include <cmath>
#include <numeric>

#include "core/text.h"
#include "model/model.h"
#include "parallel/plan/costs.h"
#include "tests/support/designs.h"
#include "tests/support/passes.h"
#include "tests/support/transfer.h"

namespace cinch::test {
namespace {

// One sequence on one rank.
struct OneSequence {
  OneSequence(const Scratch& scratch, const Overrides& recipe, int64_t length)
      : rig(tiny_run(scratch, recipe + Overrides{"train.batch=1", fmt::format("data.sequence={}", length)})),
        ids(length + 1) {
    rig.data.sources().front().read(0, ids);
  }

  std::vector<double> losses() {
    const auto tokens = std::span(ids).first(ids.size() - 1);
    rig.trainer.executor().set_tokens(tokens, std::span(ids).subspan(1));
    rig.trainer.executor().train(1);
    const std::span<const float> all = rig.trainer.executor().losses(std::ssize(tokens));
    return {all.begin(), all.end()};
  }

  double loss_with(const parallel::Block& block, const Matrix& weights) {
    upload(rig.device.backend->stream(), rig.executor().weights(block), weights);
    const std::vector<double> all = losses();
    return std::accumulate(all.begin(), all.end(), 0.0);
  }

  Rig rig;
  std::vector<int32_t> ids;
};

// In f32 a loss near 20 is good to some 4e-6, and so a slope over these steps to 2e-3. Their own error is of second
// order.
TEST(Options, GradientsMatchFiniteDifferences) {
  constexpr double kStep = 1e-3;
  for (Overrides recipe : option_recipes()) {
    SCOPED_TRACE(join(recipe, " "));
    recipe = recipe + Overrides{"model.layers=2", "model.widths=[24, 16]", "model.z_loss=0"};
    if (plan_of("", recipe).model.experts > 0) recipe.emplace_back("model.moe.aux_weight=0");
    const Scratch scratch;
    OneSequence run(scratch, scrambled(scratch, recipe), 5);
    run.losses();
    const Tensors weights = run.rig.whole(parallel::kWeights);
    const Tensors gradients = run.rig.whole(parallel::kGradients);
    for (const parallel::Block& block : run.rig.blocks()) {
      const std::string& name = run.rig.name_of(block);
      const Matrix& gradient = gradients.at(name);
      // Half along the gradient, so that its length shows, and half at random, so that what it lacks does.
      Matrix direction = Matrix::random(gradient.rows, gradient.cols, 1);
      direction = 1 / direction.norm() * direction + 1 / (gradient.norm() + 1e-9) * gradient;
      const double ahead = run.loss_with(block, weights.at(name) + kStep * direction);
      const double behind = run.loss_with(block, weights.at(name) + -kStep * direction);
      run.loss_with(block, weights.at(name));
      EXPECT_NEAR((ahead - behind) / (2 * kStep), dot(gradient, direction), 4e-3 + 2e-3 * gradient.norm()) << name;
    }
  }
}

TEST(Options, ServeACacheAndDocuments) {
  for (const Overrides& options : option_recipes()) {
    const Scratch scratch;
    Overrides recipe = scrambled(scratch, options);
    if (plan_of("", recipe).model.experts > 0) recipe.emplace_back("model.moe.aux_weight=0");
    expect_cached_equals_whole(recipe, {}, 1e-5);
    expect_packed_equals_alone(recipe, {"train.micro_batch=2", "train.recompute=full"}, *distributed::solo_world(),
                               5e-5);
  }
  expect_ring_equals_whole({}, 1e-5);
}

TEST(Options, ATokenReachesJustTheQueriesOfItsWindow) {
  for (const int64_t window : {1, 5, 100}) {
    const Scratch scratch;
    OneSequence run(scratch, {"model.layers=1", "model.widths=[16]", fmt::format("model.window={}", window)}, 170);
    const std::vector<double> before = run.losses();
    constexpr int64_t kChanged = 30;
    run.ids[kChanged] = (run.ids[kChanged] + 1) % 37;
    const std::vector<double> after = run.losses();
    // It is also the target of the token before it.
    for (int64_t t = 0; t < std::ssize(after); ++t) {
      const bool is_reached = Range{kChanged - 1, kChanged + window}.contains(t);
      EXPECT_EQ(after[t] != before[t], is_reached) << window << " " << t;
    }
  }
}

TEST(Options, AWindowCostsLessTimeAndCache) {
  const auto with = [](const std::string& window) {
    return plan_of("", {"data.sequence=4096", "train.batch=1", "model.window=" + window});
  };
  const parallel::Plan windowed = with("[128, 0]");
  EXPECT_LT(with("128").simulation.seconds, 0.3 * with("0").simulation.seconds);
  EXPECT_EQ(with("4096").simulation.seconds, with("0").simulation.seconds);
  std::vector<int64_t> rows;
  for (const model::Unit& unit :
       build_units(windowed.model, {.execution = {.cached_tokens = 4096, .cached_sequences = 2}})) {
    for (const model::Table& table : unit.tables) {
      if (table.kind == model::Table::Kind::KvCache) rows.push_back((table.rows - 1) / 2);
    }
  }
  EXPECT_EQ(rows, (std::vector<int64_t>{128 + 256, 4096, 128 + 256, 4096}));
}

TEST(Options, LayersOfOneHeadSizeKeepTheirOwnAngles) {
  const auto losses = [](const Overrides& rope) {
    const Scratch scratch;
    return OneSequence(scratch, Overrides{"model.layers=2", "model.widths=null"} + rope, 5).losses();
  };
  const std::vector<double> plain = losses({});
  EXPECT_NE(losses({"model.rope_theta=[10000, 10]"}), plain);
  EXPECT_NE(losses({"model.rope=[plain, linear]", "model.rope_scaling.factor=2"}), plain);
  EXPECT_EQ(losses({"model.rope=[plain, linear]", "model.rope_scaling.factor=1"}), plain);
}

// With a head of zeros, every logsumexp is ln V. The last row is no token's target, so it has only the softmax's term.
TEST(Options, TheZLossChangesTheGradientAndNotTheLoss) {
  const auto last_row = [](double weight) {
    const Scratch scratch;
    OneSequence run(
        scratch, {"model.vocab=38", "model.scaling.stds={lm_head.weight: 0}", fmt::format("model.z_loss={}", weight)},
        5);
    EXPECT_NEAR(run.losses().front(), std::log(38), 1e-6);
    return run.rig.whole(parallel::kGradients).at("lm_head.weight").transposed().columns({37, 38});
  };
  EXPECT_LT(relative_error(last_row(0.3), (1 + 2 * 0.3 * std::log(38)) * last_row(0)), 1e-6);
}

TEST(Options, WhatCannotWorkIsRefused) {
  const std::vector<std::pair<Overrides, std::string>> cases{
      {{"model.window=[4, 4, 0]"}, "must divide model.layers = 4"},
      {{"model.rope=[]"}, "must divide model.layers = 4"},
      {{"model.rope=dynamic"}, "plain, none, linear, llama3, yarn"},
      {{"model.rope=yarn", "model.rope_scaling.factor=2"}, "model.rope_scaling.original_length is missing"},
      {{"model.rope_scaling.factor=2"}, "no layer's kind of model.rope uses it"},
      {{"model.rope=llama3", "model.rope_scaling={factor: 2, original_length: 8, low_freq_factor: 4}"},
       "must be above"},
      {{"model.norm_position=after", "model.residual=keel"}, "has its own norm after each branch"},
      {{"model.norm_position=after", "model.norm=false"}, "model.norm is false"},
      {{"model.norm_position=after", "model.scaling={kind: sliding}"}, "undoes the scale"},
      {{"model.multipliers.logits=2", "model.scaling.kind=mup"}, "only model.scaling.kind = standard"}};
  for (const auto& one : cases) EXPECT_TRUE(refuses([&] { settings_of("", one.first); }, {one.second}));
}

}  // namespace
}  // namespace cinch::test
