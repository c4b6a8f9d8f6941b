// The sliding parametrization, and checks T1 to T6 of its laws. Their bounds are statistical, about four standard
// errors; f32 adds under 1e-5 to any of the figures, as a pass has a few hundred roundings of 6e-8.
#include <cmath>
#include <numeric>

#include "device/cpu/backend.h"
#include "model/model.h"
#include "model/steps.h"
#include "parallel/runtime/eager_runner.h"
#include "tests/support/runs.h"

namespace cinch::test {
namespace {

Overrides relu_mlp(const std::string& shape) {
  return {"model={kind: residual_mlp, vocab: 2, activation: relu, final_norm: false, scaling: {kind: sliding}, " +
          shape + "}"};
}

double mean_square(const Matrix& x) { return dot(x, x) / static_cast<double>(x.values.size()); }

// An ungated residual MLP's own units on one token, with weights that the test can set.
class Stack {
 public:
  explicit Stack(const Overrides& overrides)
      : model_(settings_of("", overrides).model), parameters_(model::list_parameters(model::build_units(model_, {}))) {
    device::cpu::use_threads(1);
    for (const Parameter& parameter : parameters_) {
      weights_[parameter.shape.name].resize(parameter.shape.whole().size());
    }
    const model::UnitBuilder steps(model_, runner_.placement());
    const auto append = [&](const std::vector<model::ProbedUnit>& more) {
      steps_.insert(steps_.end(), more.begin(), more.end());
    };
    append(steps.embedding());
    for (int64_t cut = 0; cut <= model_.layers(); ++cut) {
      append(steps.state(cut));
      if (cut < model_.layers()) append(steps.layer(cut));
    }
    runner_.set_batch({.tokens = {0}});
  }

  // The embedding is all ones.
  void draw(uint64_t seed) {
    for (const Parameter& parameter : parameters_) {
      initial_values(parameter, seed, parameter.shape.whole(), weights_[parameter.shape.name]);
    }
    std::fill_n(weights_["model.embed_tokens.weight"].begin(), model_.width, 1.0F);
  }

  // Those tensors whose names hold `part`.
  void load(const Tensors& tensors, const std::string& part = "") {
    for (const auto& [name, tensor] : tensors) {
      if (name.find(part) == std::string::npos) continue;
      std::copy(tensor.values.begin(), tensor.values.end(), weights_.at(name).begin());
    }
  }

  // h_0 to h_L.
  std::vector<Matrix> states() {
    std::vector<Matrix> all;
    for (const auto& [unit, probes] : steps_) {
      std::vector<std::byte*> places;
      for (const model::Weight& weight : unit.weights) {
        places.push_back(reinterpret_cast<std::byte*>(weights_.at(weight.parts.front().parameter.shape.name).data()));
      }
      runner_.forward(unit, places, slices_);
      if (probes.state.empty()) continue;
      const std::vector<float> values = runner_.read(probes.state.front()).values;
      all.emplace_back(1, model_.width).values.assign(values.begin(), values.end());
    }
    return all;
  }

 private:
  model::ModelSettings model_;
  std::vector<Parameter> parameters_;
  std::map<std::string, std::vector<float>> weights_;
  std::unique_ptr<device::Backend> backend_ = device::cpu::make_backend();
  parallel::EagerRunner runner_{*backend_, {}};
  parallel::EagerRunner::Slices slices_;
  std::vector<model::ProbedUnit> steps_;
};

double final_variance(const Overrides& overrides, int networks) {
  Stack stack(overrides);
  double sum = 0;
  for (int seed = 0; seed < networks; ++seed) {
    stack.draw(seed);
    sum += mean_square(stack.states().back());
  }
  return sum / networks;
}

// With a quarter of the 2,000 networks that give the bounds 0.025, 0.016 and 0.032, those double.
TEST(Sliding, T1WithoutNormsTheVarianceCompounds) {
  EXPECT_NEAR(final_variance(relu_mlp("width: 128, layers: 16, recipe: sde, norm: false"), 500),
              std::pow(1 + 1.0 / 32, 16), 0.05);
}

TEST(Sliding, T2BehindNormsItAddsUp) {
  EXPECT_NEAR(final_variance(relu_mlp("width: 128, layers: 16, recipe: sde"), 500), 1.5, 0.032);
  // BranchShape l adds D M_l / (2 K^2).
  EXPECT_NEAR(final_variance(relu_mlp("width: 128, layers: 4, mlp_inner: [4, 12, 16, 32]"), 2000), 2, 0.032);
}

TEST(Sliding, T3TheOdeRecipeAddsLittle) {
  EXPECT_NEAR(final_variance(relu_mlp("width: 64, layers: 8, recipe: ode"), 300), 1.0156, 0.008);
}

TEST(Sliding, T4GroupsRestoreIt) {
  EXPECT_NEAR(final_variance(relu_mlp("width: 64, layers: 8") + Overrides{"model.scaling.group=64"}, 400), 1.3154,
              0.036);
}

// Root mean squares over the rate, after one step of the trainer on one token.
struct Moves {
  double hidden = 0;  // Of the change of W_up, times its input.
  double by_up = 0;   // Of h_L, if only that kind of matrix changes.
  double by_down = 0;
};

// The loss is to be a scalar output. With two logits that start near zero, the cross-entropy has the gradient of half
// their difference, which is such an output once the head's deviation is sqrt(2) times the table's.
Moves first_moves(const Overrides& overrides, int networks) {
  constexpr double kRate = 0.01;
  const Scratch scratch;
  scratch.write("tokens.npy", npy_header("<u2", "64,") + bytes_of(std::vector<uint16_t>(64)));
  Stack stack(overrides);
  Moves sums;
  for (int seed = 0; seed < networks; ++seed) {
    Rig rig(tiny_run(scratch, overrides + Overrides{"model.scaling.std_mult.output=1.41421356", "data.sequence=1",
                                                    "train.batch=1", "optimizer.lr=0.01", "optimizer.clip=0",
                                                    "optimizer.weight_decay=0", fmt::format("train.seed={}", seed)}));
    const Tensors before = rig.whole(parallel::kWeights);
    rig.step();
    const Tensors after = rig.whole(parallel::kWeights);
    stack.load(before);
    const std::vector<Matrix> states = stack.states();
    for (int64_t layer = 0; layer < rig.run.model.layers(); ++layer) {
      const std::string prefix = fmt::format("model.layers.{}.", layer);
      const Matrix y = rms_norm(states[layer], before.at(prefix + "post_attention_layernorm.weight"), 0);
      const std::string up = prefix + "mlp.up_proj.weight";
      sums.hidden += mean_square(linear(y, after.at(up)) + -1 * linear(y, before.at(up))) /
                     static_cast<double>(rig.run.model.layers());
    }
    for (const auto& [part, sum] : {std::pair("up_proj", &sums.by_up), std::pair("down_proj", &sums.by_down)}) {
      stack.load(after, part);
      *sum += mean_square(stack.states().back() + -1 * states.back());
      stack.load(before, part);
    }
  }
  const auto root = [&](double sum) { return std::sqrt(sum / networks) / kRate; };
  return {root(sums.hidden), root(sums.by_up), root(sums.by_down)};
}

// A larger network averages over more channels itself, so fewer are drawn.
TEST(Sliding, T5TheFirstStepHasOneSizeAtEveryScale) {
  for (const auto& [optimizer, hidden, by_down] :
       {std::tuple("{kind: sgd}", 0.77, 0.71), std::tuple("{kind: adamw}", 0.57, 0.45),
        std::tuple("{kind: muon, muon_scale: sliding}", 0.70, 0.58)}) {
    std::array<std::vector<double>, 2> sizes{{{hidden}, {by_down}}};  // First those of an independent program.
    for (const auto& [q, networks] : {std::pair(8, 16), std::pair(16, 8), std::pair(32, 2)}) {
      const Moves moves = first_moves(relu_mlp(fmt::format("width: {}, layers: {}, recipe: sde", q * q, q)) +
                                          Overrides{std::string("optimizer=") + optimizer},
                                      networks);
      sizes[0].push_back(moves.hidden);
      sizes[1].push_back(moves.by_down);
    }
    for (const std::vector<double>& all : sizes) {
      const auto [least, most] = std::minmax_element(all.begin(), all.end());
      EXPECT_LT(*most / *least, 1.35) << optimizer << testing::PrintToString(all);
    }
  }
}

TEST(Sliding, T6OnlyBetaInflatesTheStep) {
  const auto ratio = [](const char* setting) {
    const Moves moves = first_moves(relu_mlp("width: 64, layers: 32") + Overrides{setting}, 6);
    return moves.by_up / moves.hidden;
  };
  EXPECT_LT(ratio("model.scaling.group=1"), 1);
  EXPECT_GT(ratio("model.scaling.beta=8.87"), 4);
  EXPECT_LT(ratio("model.scaling.group=256"), 1.5);
}

std::map<std::string, Parameter> parameters_of(const Overrides& overrides) {
  std::map<std::string, Parameter> parameters;
  for (const Parameter& parameter : plan_of("", overrides).parameters) parameters[parameter.shape.name] = parameter;
  return parameters;
}

// Its deviation or value, and the factors for Adam, SGD, Muon and eps.
void expect_row(const Parameter& parameter, const std::array<double, 5>& wanted) {
  const auto [adam, sgd, muon, eps] = parameter.factors;
  const std::array got{parameter.init_scale, adam, sgd, muon, eps};
  for (size_t i = 0; i < got.size(); ++i) {
    EXPECT_NEAR(got.at(i), wanted.at(i), 1e-12 * wanted.at(i)) << parameter.shape.name << ", column " << i;
  }
}

// Layer 1 has D = 64. Its MLP has M = 16 of K = 40 and beta = 2, and its attention M = 4 of K = 20 and beta = 3.
const Overrides kUnequal{
    "model={vocab: 37, width: 16, layers: 2, widths: [16, 64], mlp_inner: [24, 16], heads: [4, 1], kv_heads: [2, 1], "
    "head_size: 4, bias: true, expand: project, scaling: {kind: sliding, beta: 2, attention_beta: 3}}"};

TEST(Sliding, FollowsItsTableInUnequalLayers) {
  const auto all = parameters_of(kUnequal);
  const auto of_layer = [&](const std::string& name) { return all.at("model.layers.1." + name); };
  expect_row(all.at("model.embed_tokens.weight"), {1, 1, 16, 1, 1.0 / 16});
  expect_row(all.at("lm_head.weight"), {1.0 / 16, 1.0 / 16, 1.0 / 16, 1, 1});
  expect_row(all.at("model.norm.weight"), {1, 1, 64, 1, 1.0 / 64});
  expect_row(of_layer("mlp.gate_proj.weight"), {0.125, 1.0 / 64, 0.625, 0.5, 0.025});
  expect_row(of_layer("mlp.down_proj.weight"), {0.4, 0.05, 6.4, 1.6, 1.0 / 64});
  expect_row(of_layer("mlp.up_proj.bias"), {0, 1, 40, 1, 0.025});
  expect_row(of_layer("mlp.down_proj.bias"), {0, 0.4, 25.6, 1, 1.0 / 64});
  expect_row(of_layer("post_attention_layernorm.weight"), {1, 1, 160, 1, 1.0 / 160});
  expect_row(of_layer("input_layernorm.weight"), {1, 1, 320, 1, 1.0 / 320});
  expect_row(of_layer("self_attn.k_proj.weight"), {0.125, 1.0 / 64, 0.3125, 0.25, 0.05});
  expect_row(of_layer("self_attn.o_proj.weight"), {1.2, 0.15, 28.8, 2.4, 1.0 / 64});
  expect_row(of_layer("expand.weight"), {0.25, 1.0 / 16, 3, std::sqrt(3), 1.0 / 48});

  const auto tuned = parameters_of(
      kUnequal + Overrides{"model.scaling.std_mult={attention_down: 0.5}", "model.scaling.rate_mult={up: 3}"});
  EXPECT_DOUBLE_EQ(tuned.at("model.layers.1.self_attn.o_proj.weight").init_scale, 0.6);
  EXPECT_EQ(tuned.at("model.layers.1.mlp.gate_proj.weight").lr_factor, 3);
  EXPECT_EQ(tuned.at("model.layers.1.self_attn.q_proj.weight").lr_factor, 1);
  EXPECT_EQ(settings_of("", kUnequal + Overrides{"model.tie_embeddings=true"}).model.scaling.width_mult, 16);
}

TEST(Sliding, ABaseShapeDividesTheFactorsAndNotTheDeviations) {
  const Overrides based{
      "model={vocab: 37, width: 16, layers: 2, head_size: 4, bias: true, recipe: {kind: sde, alpha: 0.5}, "
      "scaling: {kind: sliding, beta: 2, base: {width: 16, layers: 2}}}"};
  for (const auto& [name, parameter] : parameters_of(based)) EXPECT_EQ(parameter.factors, Factors{}) << name;
  // The MLP's M stays 16 while its K grows 4 times; attention's M grows 4 times, and its K 16.
  const auto large = parameters_of(based + Overrides{"model.width=64", "model.layers=8"});
  expect_row(large.at("model.layers.7.mlp.down_proj.weight"), {0.125, 0.25, 1, 0.5, 0.25});
  expect_row(large.at("model.layers.7.self_attn.q_proj.weight"), {0.125, 0.25, 4, 1, 1.0 / 16});
}

TEST(Parameters, OnlyHiddenMatricesAreMuons) {
  const Overrides experts{"model.widths=null", "model.mlp_ratio=null", "model.moe={experts: 2, top_k: 1, inner: 4}",
                          "model.residual=moda"};
  for (const Overrides& recipe : {kUnequal, experts, Overrides{"model.residual=hc"}}) {
    for (const auto& [name, parameter] : parameters_of(recipe)) {
      const bool is_hidden =
          (name.ends_with("_proj.weight") && name.find(".hc.") == std::string::npos) || name.ends_with("expand.weight");
      EXPECT_EQ(parameter.hidden_matrices, name.ends_with("depth_kv.weight") ? 2 : is_hidden ? 1 : 0) << name;
    }
  }
}

TEST(Parameters, GivenDeviationsOverrideEveryRule) {
  const auto all = parameters_of(
      {"model.residual=deepnorm", "model.bias=true",
       "model.scaling.stds={model.layers.1.mlp.down_proj.weight: 0.7, model.layers.0.mlp.up_proj.bias: 2}"});
  EXPECT_EQ(all.at("model.layers.1.mlp.down_proj.weight").init_scale, 0.7);
  EXPECT_LT(all.at("model.layers.2.mlp.down_proj.weight").init_scale, 0.3);
  EXPECT_EQ(all.at("model.layers.0.mlp.up_proj.bias").init, Init::Normal);
  EXPECT_EQ(all.at("model.layers.0.mlp.up_proj.bias").init_scale, 2);
  const auto projected = parameters_of({"model.expand=project", "model.scaling.stds.model.layers.0.expand.weight=1"});
  EXPECT_DOUBLE_EQ(projected.at("model.layers.0.expand.weight").init_scale, std::sqrt(3));  // A uniform's bound.
}

TEST(Parameters, APlainMlpStartsCritical) {
  const auto all =
      parameters_of({"model={kind: plain_mlp, vocab: 37, width: 16, layers: 2, widths: [4, 8], "
                     "activation: gelu}"});
  EXPECT_NEAR(all.at("model.embed_tokens.weight").init_scale, std::sqrt(3.5615528), 1e-6);
  EXPECT_NEAR(all.at("model.layers.1.linear.weight").init_scale, std::sqrt(1.98305826 / 4), 1e-6);
  EXPECT_NEAR(all.at("model.layers.1.linear.bias").init_scale, std::sqrt(0.17292239), 1e-6);
  EXPECT_EQ(all.at("lm_head.weight").shape.dims, (std::vector<int64_t>{37, 8}));
}

}  // namespace
}  // namespace cinch::test
