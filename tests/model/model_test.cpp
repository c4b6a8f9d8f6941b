#include <cmath>
#include <set>

#include "core/text.h"
#include "tests/support/designs.h"

namespace cinch::test {
namespace {

// Rounding in f32, 6e-8 a time, compounds through up to 5 layers of sharp attention in each direction.
constexpr double kGradientTolerance = 5e-5;

void expect_matches_reference(const Overrides& overrides) {
  SCOPED_TRACE(join(overrides, " "));
  const Scratch scratch;
  Rig rig(tiny_run(scratch, overrides + Overrides{"data.shuffle=false"}));
  // A first step moves the gains away from 1, where a fault in them would not show.
  rig.step();
  rig.trainer.compute_gradients();
  const parallel::Batch& batch = rig.run.batch;
  std::vector<int32_t> ids(batch.tokens() + 1);
  rig.data.sources().front().read(batch.tokens(), ids);
  const auto loss_at = [&](const Tensors& weights) {
    return reference_loss(rig.run.model, weights, {ids.begin(), ids.end() - 1}, {ids.begin() + 1, ids.end()},
                          batch.sequence, rig.plan.layout.micro_batch);
  };
  const Tensors weights = rig.whole(parallel::kWeights);
  const Tensors gradients = rig.whole(parallel::kGradients);
  for (const auto& entry : gradients) {
    Tensors moved = weights;
    const double error = gradient_error(entry.second, weights.at(entry.first), [&](const Matrix& value) {
      moved[entry.first] = value;
      const Losses losses = loss_at(moved);
      return losses.loss + rig.run.model.aux_weight * losses.aux_loss;
    });
    EXPECT_LT(error * entry.second.norm() / size_of_gradient(gradients, entry.first), kGradientTolerance)
        << entry.first;
  }
  const io::StepMetrics result = rig.trainer.update();
  const Losses wanted = loss_at(weights);
  EXPECT_NEAR(result.loss, wanted.loss, 2e-6);
  EXPECT_NEAR(result.experts ? result.experts->aux_loss : 0, wanted.aux_loss, 1e-6 * wanted.aux_loss);
}

TEST(Model, EveryWayToExpandMatchesPlainLoops) {
  for (const std::string way : {"carry", "zero", "project", "project_all"}) {
    // Ends wider than the embedding, and then narrower than the head.
    for (const std::string widths : {"[24, 8, 32]", "[8, 24, 8]"}) {
      expect_matches_reference({"model.expand=" + way, "model.layers=3", "model.widths=" + widths, "train.batch=2"});
    }
  }
}

TEST(Model, EveryOptionMatchesPlainLoops) {
  expect_matches_reference({"model.kv_heads=2", "model.tie_embeddings=true", "train.batch=4", "train.micro_batch=2"});
  expect_matches_reference({"model.scaling={kind: mup, init_std: 0.5, embedding_mult: 3}", "model.kv_heads=1",
                            "model.norm_eps=0.1", "model.rope_theta=50", "train.batch=1"});
  // More tokens than the loss takes at once.
  expect_matches_reference(
      {"model.layers=1", "model.widths=[8]", "data.sequence=3", "train.batch=91", "train.micro_batch=91"});
}

TEST(Model, ExpertsMatchPlainLoops) {
  const Overrides two_layers{"model.layers=2", "model.widths=[24, 8]", "model.mlp_ratio=null", "train.batch=4"};
  expect_matches_reference(
      two_layers + Overrides{"model.moe={experts: 5, top_k: 2, inner: 7, aux_weight: 0.3}", "train.micro_batch=2"});
  expect_matches_reference(two_layers + Overrides{"model.moe={experts: 5, top_k: 2, inner: 7, aux_weight: 0.3}",
                                                  "model.moe.balance=sequence", "train.micro_batch=4",
                                                  "train.recompute=full"});
  expect_matches_reference(
      two_layers + Overrides{"model.moe={experts: 3, top_k: 1, inner: 4, aux_weight: 1}", "train.recompute=cheap"});
  expect_matches_reference(two_layers + Overrides{"model.moe={experts: 2, top_k: 2, inner: 9, aux_weight: 0}"});
}

TEST(Model, EveryKindMatchesPlainLoops) {
  for (const Overrides& recipe : kind_recipes()) {
    for (const char* recompute : {"train.recompute=none", "train.recompute=full"}) {
      const Scratch scratch;
      expect_matches_reference(scrambled(scratch, recipe + Overrides{"data.sequence=4", "train.batch=2", recompute}));
    }
  }
}

TEST(Model, EveryDesignMatchesPlainLoops) {
  const Overrides small{"model.layers=3", "data.sequence=4", "train.batch=2"};
  std::vector<Overrides> designs = design_recipes();
  designs.push_back({"model.residual={kind: hc, sum_before_norm: true}"});
  for (const Overrides& design : designs) {
    const Scratch scratch;
    expect_matches_reference(scrambled(scratch, small + Overrides{"model.widths=[24, 8, 32]"} + design));
    // A last layer narrower than the head, and factors and an epsilon that matter.
    expect_matches_reference(
        scrambled(scratch, small +
                               Overrides{"model.widths=[8, 24, 8]", "model.norm_eps=0.1", "train.recompute=full",
                                         "model.scaling={kind: mup, init_std: 0.5, embedding_mult: 3}",
                                         "model.mlp_ratio=null", "model.moe={experts: 2, top_k: 2, inner: 7}"} +
                               design));
  }
}

TEST(Model, PresetsHaveThePapersShapes) {
  struct Shape {
    std::string preset;
    int64_t ends, waist, parameters, twin_parameters;
  };
  for (const Shape& shape :
       {Shape{"200m", 1152, 192, 237637504, 233215360}, Shape{"500m", 1760, 288, 553716704, 546446400},
        Shape{"1b", 2400, 384, 1116007840, 1095617280}, Shape{"2b", 3040, 480, 1986834592, 1959371200},
        Shape{"3b", 3040, 480, 2936190112, 2894667200}}) {
    const parallel::Plan plan = plan_of(shape.preset, {});
    const std::vector<int64_t>& widths = plan.model.widths;
    EXPECT_EQ((std::vector{widths.front(), widths[widths.size() * 3 / 4 - 1], widths.back()}),
              (std::vector{shape.ends, shape.waist, shape.ends}));
    EXPECT_EQ(plan.parameter_count(), shape.parameters);
    EXPECT_EQ(plan_of(shape.preset + "-constant", {}).parameter_count(), shape.twin_parameters);
  }
}

TEST(Model, TheSolverCountsKeyHeadsAndTheMlpRatio) {
  for (const Overrides& variant :
       {Overrides{"model.kv_heads=2"}, Overrides{"model.mlp_ratio=1"}, Overrides{"model.mlp_inner=11000"}}) {
    const Overrides fine = variant + Overrides{"model.width=16000", "model.vocab=16", "data.sequence=8"};
    const parallel::Plan bowtie = plan_of("2b", fine);
    const model::ModelSettings& model = bowtie.model;
    const int64_t beyond = model.widths[0] - model.width;
    const int64_t unused =
        beyond * (model.widths[0] * (model.heads[0] + 2 * model.kv_heads[0]) / model.heads[0] + model.inners.back());
    // Rounding moves each of 40 widths by a part in a thousand at most.
    EXPECT_NEAR(static_cast<double>(bowtie.parameter_count() - unused) /
                    static_cast<double>(plan_of("2b-constant", fine).parameter_count()),
                1, 1e-3);
  }
}

TEST(Model, MupSetsDeviationsAndRatesByLayerWidth) {
  std::map<std::string, Parameter> parameters;
  for (const Parameter& parameter : plan_of("200m", {"model.expand=project"}).parameters) {
    parameters[parameter.shape.name] = parameter;
  }
  const auto expect = [&](const char* name, Init init, double scale, double rate) {
    EXPECT_EQ(parameters.at(name).init, init) << name;
    EXPECT_NEAR(parameters.at(name).init_scale, scale, 1e-12) << name;
    EXPECT_EQ(parameters.at(name).lr_factor, rate) << name;
  };
  const double waist = 0.1 * std::sqrt(640.0 / (192 * 8));
  expect("lm_head.weight", Init::Normal, 0.1, 1);
  expect("model.layers.11.self_attn.k_proj.weight", Init::Normal, waist, 0.125);
  expect("model.layers.11.mlp.up_proj.weight", Init::Normal, waist, 0.125);
  expect("model.layers.11.self_attn.o_proj.weight", Init::Normal, waist / std::sqrt(32), 0.125);
  expect("model.layers.11.mlp.down_proj.weight", Init::Normal, waist / std::sqrt(32), 0.125);
  expect("model.layers.12.expand.weight", Init::Uniform, 1 / std::sqrt(192), 1);
  expect("model.norm.weight", Init::Ones, 1, 1);
}

TEST(Model, NoTwoMatricesStartEqual) {
  const Scratch scratch;
  std::set<double> first_values;
  size_t matrices = 0;
  for (const auto& [name, weight] : Rig(tiny_run(scratch, {"model.widths=null"})).whole(parallel::kWeights)) {
    if (weight.rows == 1) continue;
    ++matrices;
    first_values.insert(weight.at(0, 0));
  }
  EXPECT_EQ(matrices, 2 + 4 * 7);
  EXPECT_EQ(first_values.size(), matrices);
}

TEST(Model, RefusesShapesThatCannotBeBuilt) {
  const auto refused = [](const Overrides& overrides, const std::vector<std::string>& parts) {
    return refuses([&] { plan_of("200m", overrides); }, parts);
  };
  EXPECT_TRUE(refused({"model.kv_heads=3"}, {"model.kv_heads", "divide"}));
  EXPECT_TRUE(refused({"model.widths=[64, 64]"}, {"2 widths", "model.layers is 16"}));
  EXPECT_TRUE(refused({"model.layers=2", "model.widths=[64, 48]"}, {"48", "multiple of 32"}));
  EXPECT_TRUE(refused({"model.widths.quantum=16"}, {"model.widths.quantum", "multiple of 32"}));
  EXPECT_TRUE(refused({"model.widths.bottleneck_ratio=0.01"}, {"narrowest layer to 0"}));
  EXPECT_TRUE(refused({"model.layers=12"}, {"bottleneck_layer", "2 to 11"}));
}

}  // namespace
}  // namespace cinch::test
