// Identities between the designs. model_test.cpp holds each to its equations, which have MoDA's single softmax, and to
// finite differences. Those of cuts and split heads are in design_layouts_test.cpp, and those of analyses in
// test_analyze.py.
#include "tests/support/designs.h"

#include <cmath>
#include <numeric>

#include "core/text.h"
#include "device/cpu/backend.h"
#include "device/residual.h"
#include "tests/support/passes.h"

namespace cinch::test {
namespace {

// As in model_test.cpp.
constexpr double kTolerance = 5e-5;

using Edit = std::function<double(const std::string& name)>;

struct Outcome {
  double loss = 0;
  Tensors gradients;
};

double unchanged(const std::string& /*name*/) { return 1; }

// With Pre-LN's initial tensors, times what `factor` gives for each, wherever the design has them too. The gradients
// are those of the tensors before that.
Outcome outcome(Overrides recipe, const Edit& factor = unchanged, const std::function<void(Tensors&)>& rewrite = {}) {
  const Scratch scratch;
  recipe = Overrides{"model.widths=null", "model.kv_heads=2", "train.batch=2"} + recipe;
  Tensors weights = Rig(tiny_run(scratch, recipe)).whole(parallel::kWeights);
  const Tensors plain = Rig(tiny_run(scratch, recipe + Overrides{"model.residual=pre_ln"})).whole(parallel::kWeights);
  for (const auto& [name, weight] : plain) weights.at(name) = factor(name) * weight;
  if (rewrite) rewrite(weights);
  Rig rig(tiny_run(scratch, starting_from(scratch, recipe, weights)));
  rig.trainer.compute_gradients();
  Tensors gradients = rig.whole(parallel::kGradients);
  for (const auto& [name, weight] : plain) gradients.at(name) = factor(name) * gradients.at(name);
  return {rig.trainer.update().loss, std::move(gradients)};
}

bool has(const std::string& name, const char* part) { return name.find(part) != std::string::npos; }

// The matrices' gradients depend on every logit.
void expect_same(const Outcome& got, const Outcome& wanted, double tolerance = kTolerance) {
  EXPECT_NEAR(got.loss / wanted.loss, 1, tolerance);
  for (const auto& [name, gradient] : wanted.gradients) {
    EXPECT_LT(relative_error(got.gradients.at(name), gradient), tolerance) << name;
  }
}

TEST(Designs, HyperConnectionsStartAsPreLn) {
  expect_same(outcome({"model.residual=hc"}),
              outcome({}, [](const std::string& name) { return name == "model.norm.weight" ? 4 : 1; }));
  expect_same(outcome({"model.residual={kind: hc, sum_before_norm: true}", "model.norm_eps=0"}),
              outcome({"model.norm_eps=0"}));
  // Its read weights sum to 1.0007, and its mix is the identity to 1e-3, of equal streams.
  expect_same(outcome({"model.residual=mhc"}), outcome({}), 2 * kTolerance);
}

TEST(Designs, TheScalesOfRoutingStartWithNoGradient) {
  for (const char* design : {"model.residual=hc", "model.residual=mhc", "model.residual=full_attnres"}) {
    int found = 0;
    for (const auto& [name, gradient] : outcome({design}).gradients) {
      if (!name.ends_with("scale") && !name.ends_with("key_gain")) continue;
      EXPECT_EQ(gradient.norm(), 0) << name;
      ++found;
    }
    EXPECT_GE(found, 8) << design;
  }
}

TEST(Designs, AttnResStartsAsPreLnWhereEpsilonIsNegligible) {
  const Edit large = [](const std::string& name) {
    return has(name, "embed") || has(name, "o_proj") || has(name, "down_proj") ? 1024 : 1;
  };
  for (const int block : {1, 2, 3, 8}) {
    expect_same(outcome({fmt::format("model.residual={{kind: block_attnres, block: {}}}", block)}, large),
                outcome({}, large));
  }
}

TEST(Designs, LnsIsPreLnWithSmallerGains) {
  expect_same(outcome({"model.residual=lns"}), outcome({}, [](const std::string& name) {
                return has(name, "layernorm") ? 1 / std::sqrt(std::stoi(name.substr(13)) + 1) : 1;
              }));
}

TEST(Designs, SandwichIgnoresTheScaleOfItsOutputs) {
  const Overrides recipe{"model.residual=sandwich", "model.norm_eps=0"};
  expect_same(
      outcome(recipe, [](const std::string& name) { return has(name, "o_proj") || has(name, "down_proj") ? 7 : 1; }),
      outcome(recipe));
}

// DeepNorm and KEEL give the norm's op x + y / a and eps / a^2 in place of a x + y.
TEST(Designs, AFactorAheadOfANormMovesIntoItsEpsilon) {
  constexpr float kFactor = 8;
  constexpr float kEps = 20;  // Near the mean square of a x + y, so that it matters.
  const std::unique_ptr<device::Backend> backend = device::cpu::make_backend();
  for (const bool centered : {false, true}) {
    std::array<std::array<float, 16>, 6> memory{};
    const auto put = [&](int index, const Matrix& row) {
      std::copy(row.values.begin(), row.values.end(), memory.at(index).begin());
      return device::Tensor::packed(reinterpret_cast<std::byte*>(memory.at(index).data()), 1, row.cols);
    };
    const Matrix x = Matrix::random(1, 16, 1);
    const Matrix y = Matrix::random(1, 16, 2);
    const Matrix norm_weight = Matrix::random(1, 16, 3);
    const device::Tensor stream = put(0, x);
    backend->stream().rms_norm({put(1, x), put(2, x), put(3, Matrix(1, 1)), stream, put(4, norm_weight),
                                kEps / (kFactor * kFactor), stream, put(5, y), 1 / kFactor, 1, centered});
    Matrix sum = kFactor * x + y;
    const double mean = centered ? std::accumulate(sum.values.begin(), sum.values.end(), 0.0) / 16 : 0;
    for (double& value : sum.values) value -= mean;
    Matrix got(1, 16);
    got.values.assign(memory[1].begin(), memory[1].end());
    EXPECT_LT(relative_error(got, rms_norm(sum, norm_weight, kEps)), 16 * 6e-8) << centered;
  }
}

TEST(Designs, ModaIsPreLnOnlyWithOneLayer) {
  expect_same(outcome({"model.residual=moda", "model.layers=1"}), outcome({"model.layers=1"}));
  EXPECT_GT(std::abs(outcome({"model.residual=moda"}).loss - outcome({}).loss), 1e-3);
}

// Of two layers with heads of 4 channels, of which RoPE turns 1 and 3 by only 0.01 a position. The stream's first
// coordinate is made positive, and gives channel 1 of the second layer's queries and of all listed keys opposite signs.
// Neither channel adds to any score within a sequence.
void mask_the_list(Tensors& weights) {
  Matrix& embedding = weights.at("model.embed_tokens.weight");
  for (int64_t row = 0; row < embedding.rows; ++row) embedding.at(row, 0) = 1;
  for (const char* name : {"self_attn.o_proj", "mlp.down_proj"}) {
    Matrix& output = weights.at(fmt::format("model.layers.0.{}.weight", name));
    std::fill_n(output.values.begin(), output.cols, 0);
  }
  for (const auto& [name, heads, factor] : {std::tuple("0.self_attn.q_proj", 4, 0),
                                            {"0.self_attn.k_proj", 2, -100},
                                            {"0.mlp.depth_kv", 2, -100},
                                            {"1.self_attn.q_proj", 4, 100},
                                            {"1.self_attn.k_proj", 2, 0}}) {
    const auto found = weights.find(fmt::format("model.layers.{}.weight", name));
    for (int row = 1; found != weights.end() && row < 4 * heads; row += 2) {
      std::fill_n(&found->second.at(row, 0), found->second.cols, 0);
      if (row % 4 == 1) found->second.at(row, 0) = factor;
    }
  }
}

TEST(Designs, ModaIsPreLnWithItsListMaskedOut) {
  const Outcome masked = outcome({"model.residual=moda", "model.layers=2"}, unchanged, mask_the_list);
  expect_same(masked, outcome({"model.layers=2"}, unchanged, mask_the_list));
  EXPECT_EQ(masked.gradients.at("model.layers.0.mlp.depth_kv.weight").norm(), 0);
}

TEST(Designs, ALaterTokenChangesNoBitOfAnEarlierLoss) {
  std::vector<Overrides> designs = design_recipes();
  designs.push_back({"model.residual=pre_ln"});
  for (const Overrides& design : designs) {
    const Scratch scratch;
    expect_causal(scrambled(scratch, design));
  }
}

// So no design lets a later token, or another document, reach an earlier one.
TEST(Designs, PackedDocumentsAndCachedPassesEqualWholeOnes) {
  for (const Overrides& design : design_recipes()) {
    const Scratch scratch;
    const Overrides recipe = scrambled(scratch, design);
    expect_packed_equals_alone(recipe, {}, *distributed::solo_world(), kTolerance);
    expect_cached_equals_whole(recipe, {}, kTolerance);
  }
}

// The mix that mHC's op finds from these logits.
Matrix mix_of(const std::vector<float>& logits) {
  const std::unique_ptr<device::Backend> backend = device::cpu::make_backend();
  std::array<std::array<float, 32>, 6> memory{};
  const auto tensor = [&](int index, int64_t cols) {
    return device::Tensor::packed(reinterpret_cast<std::byte*>(memory.at(index).data()), 1, cols);
  };
  std::copy(logits.begin(), logits.end(), memory[0].begin() + 8);
  const device::Tensor zero = tensor(1, 1);
  backend->stream().residual(
      {device::ReadStreams{{true, tensor(2, 5), tensor(1, 32), tensor(3, 28), {tensor(0, 24), tensor(1, 3)}},
                           {zero, zero, zero, zero},
                           tensor(4, 1)}});
  Matrix mix(4, 4);
  mix.values.assign(memory[3].begin() + 8, memory[3].begin() + 24);
  return mix;
}

TEST(Designs, SinkhornGivesThePublishedValues) {
  const Matrix start = mix_of({0, -8, -8, -8, -8, 0, -8, -8, -8, -8, 0, -8, -8, -8, -8, 0});
  EXPECT_NEAR(start.at(2, 2), 0.998990629, 3e-7);
  EXPECT_NEAR(start.at(1, 3), 0.000336124, 1e-9);
  // The fourth stream stays apart, but for the 1e-6 that every entry gains.
  const Matrix mix = mix_of({0, 1, 2, -40, 3, 1, 0, -40, -1, 2, 0.5, -40, -40, -40, -40, 0});
  const std::array wanted{0.0896539, 0.1869860, 0.7233578, 0.8634064, 0.0896557,
                          0.0469398, 0.0469387, 0.7233573, 0.2297015};
  for (int i = 0; i < 9; ++i) EXPECT_NEAR(mix.at(i / 3, i % 3), wanted.at(i), 3e-6);
}

TEST(Designs, SinkhornEndsOnColumnsThatSumToOne) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    const Matrix logits = Matrix::random(4, 4, seed, seed % 2 == 0 ? 1 : 4);
    const Matrix mix = mix_of({logits.values.begin(), logits.values.end()});
    for (int64_t col = 0; col < 4; ++col) {
      // 1.1e-6 in exact arithmetic, and five roundings.
      EXPECT_NEAR(mix.at(0, col) + mix.at(1, col) + mix.at(2, col) + mix.at(3, col), 1, 1.1e-6 + 5 * 6e-8) << seed;
    }
  }
}

TEST(Designs, ExtraParametersAndValuesAcrossACutAreAsCounted) {
  const Overrides shape{"model={vocab: 64, width: 1024, layers: 24, heads: 16, mlp_inner: 2736}", "parallel.pipeline=2",
                        "parallel.partition=[12]", "parallel.vocab=false"};
  const int64_t plain = plan_of("", shape, 2).parameter_count();
  for (const auto& [design, values, extra] :
       std::vector<std::tuple<std::string, int64_t, int64_t>>{{"lns", 1024, 0},
                                                              {"deepnorm", 1024, 0},
                                                              {"sandwich", 1024, 49152},
                                                              {"keel", 1024, 48128},
                                                              {"moda", 50176, 48234496},
                                                              {"hc", 4096, 296160},
                                                              {"mhc", 4096, 4719888},
                                                              {"block_attnres", 5120, 98304},
                                                              {"full_attnres", 25600, 98304}}) {
    const parallel::Plan plan = plan_of("", shape + Overrides{"model.residual=" + design}, 2);
    int64_t sent = 0;
    for (const parallel::Route& route : plan.routing.routes) sent += route.values_per_token();
    EXPECT_EQ(sent, values) << design;
    EXPECT_EQ(plan.parameter_count() - plain, extra) << design;
  }
}

TEST(Designs, InitialScalesAndDecayFollowTheDesign) {
  const auto parameter = [](const std::string& design, const std::string& name) {
    const parallel::Plan plan = plan_of("", {"model.residual=" + design});
    return *std::find_if(plan.parameters.begin(), plan.parameters.end(),
                         [&](const Parameter& one) { return one.shape.name == "model.layers.1." + name; });
  };
  EXPECT_DOUBLE_EQ(parameter("deepnorm", "self_attn.v_proj.weight").init_scale, 0.3 * std::pow(32, -0.25));
  EXPECT_DOUBLE_EQ(parameter("deepnorm", "self_attn.k_proj.weight").init_scale, 0.3);
  EXPECT_DOUBLE_EQ(parameter("hc", "mlp.down_proj.weight").init_scale, 0.15);
  EXPECT_DOUBLE_EQ(parameter("mhc", "self_attn.o_proj.weight").init_scale, 0.15);
  EXPECT_EQ(parameter("hc", "mlp.hc.mix_static").pattern,
            (std::vector<float>{0, 1, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1}));
  EXPECT_EQ(parameter("mhc", "mlp.mhc.scale").decay, Decay::Never);
}

TEST(Designs, SettingsHaveOneRecordedFormAndAreChecked) {
  const auto recorded = [](const std::string& design) {
    return settings_of("", {"model.residual=" + design}).resolved.yaml();
  };
  EXPECT_EQ(recorded("{kind: keel}"), recorded("keel"));
  EXPECT_EQ(recorded("block_attnres"), recorded("{kind: block_attnres, block: 1}"));
  EXPECT_TRUE(refuses([&] { recorded("{kind: keel, block: 2}"); }, {"model.residual.block", "keel"}));
  const auto with_block = [](const std::string& design) {
    return settings_of("", {"model.residual=" + design, "model.residual.block=2"}).resolved.yaml();
  };
  EXPECT_EQ(with_block("block_attnres"), recorded("{kind: block_attnres, block: 2}"));
  EXPECT_TRUE(refuses([&] { with_block("keel"); }, {"model.residual.block", "keel"}));
  EXPECT_TRUE(refuses([] { settings_of("", {"model.width.block=2"}); }, {"model.width is not a map"}));
  EXPECT_TRUE(refuses([&] { recorded("post_ln"); }, {"model.residual", "full_attnres"}));
  EXPECT_TRUE(refuses([&] { recorded("moda"); }, {"model.widths", "one head size"}));
  EXPECT_TRUE(refuses([] { settings_of("", {"model.residual=hc", "model.expand=zero"}); }, {"model.expand", "carry"}));
}

}  // namespace
}  // namespace cinch::test
