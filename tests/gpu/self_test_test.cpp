#include "train/self_test/self_test.h"

#include <gtest/gtest.h>

#include <array>
#include <cstdlib>
#include <set>

#include "core/text.h"
#include "device/cpu/backend.h"
#include "tests/gpu/test_device.h"
#include "tests/support/designs.h"
#include "train/self_test/arena.h"
#include "train/self_test/comparison.h"

namespace cinch::test {
namespace {

const Overrides kRouted{"model.mlp_ratio=null", "model.moe={experts: 5, top_k: 2, inner: 12}"};
const Overrides kPacked{"data.documents=true", "data.eos=0"};

bool tests_all_miniatures() { return std::getenv("CINCH_ALL_MINIATURES") != nullptr; }

class SelfTest : public testing::Test {
 protected:
  void SetUp() override {
    if (gpu_device() == "cpu") GTEST_SKIP() << "only a GPU is self-tested";
    device_ = train::open_device(train::device_named(gpu_device()), false, *world_);
    device_.use_threads(0, gpu_device() == "emulated" ? 1 : 0);
  }
  void TearDown() override {
    for (const std::string& variable : variables_) unsetenv(variable.c_str());
  }

  void emulate(const std::string& what, const std::string& value) {
    setenv(variables_.emplace_back("CINCH_EMULATED_" + what).c_str(), value.c_str(), 1);
  }
  train::SelfTestResult result_of(const Overrides& recipe, const std::string& preset = "",
                                  std::optional<train::MiniatureSize> size = {}) {
    return train::self_test(settings_of(preset, recipe + Overrides{"device=" + gpu_device()}), device_, *world_, size);
  }
  void expect_pass(const Overrides& recipe, const std::string& preset = "",
                   std::optional<train::MiniatureSize> size = {}) {
    const train::SelfTestResult result = result_of(recipe, preset, size);
    EXPECT_EQ(result.failure.value_or("") + result.warning.value_or(""), "") << preset << " " << join(recipe, " ");
  }
  bool takes_grouped_kernel() const { return device_.backend->stream().takes_device_counts(device::DType::BF16); }

 private:
  std::unique_ptr<distributed::World> world_ = distributed::solo_world();
  train::Device device_;
  std::vector<std::string> variables_;
};

// The size that a real GPU gets takes the emulated one minutes.
TEST_F(SelfTest, ThePresetsPass) {
  const auto size = tests_all_miniatures() ? std::optional(train::kFullMiniature) : std::nullopt;
  expect_pass({}, "2b", size);
  expect_pass(kPacked, "3b", size);
}

TEST_F(SelfTest, EveryDesignKindAndOptionPasses) {
  std::vector<Overrides> recipes = design_recipes();
  for (const Overrides& kind : kind_recipes()) recipes.push_back(kind);
  for (const Overrides& options : option_recipes()) recipes.push_back(options);
  const std::array<Overrides, 3> ways{
      Overrides{"optimizer.kind=muon"},
      Overrides{"train.precision=fp32", "optimizer.kind=sgd"},
      Overrides{"train.stream_precision=bf16"},
  };
  for (size_t i = 0; i < recipes.size(); ++i) {
    for (size_t way = 0; way < ways.size(); ++way) {
      if (tests_all_miniatures() || way == i % ways.size()) expect_pass(recipes[i] + ways.at(way));
    }
  }
}

TEST_F(SelfTest, DrawnModelsPass) {
  for (uint64_t seed = 0; seed < (tests_all_miniatures() ? 200 : 4); ++seed) {
    const Overrides precision{seed % 2 == 0 ? "train.precision=bf16" : "train.precision=fp32"};
    expect_pass(draw_run(seed, 1).recipe + precision + (seed % 3 == 0 ? kPacked : Overrides{}));
  }
}

// Their results cancel to nothing, saturate or overflow.
TEST_F(SelfTest, DegenerateModelsPass) {
  for (const char* model : {"kind: residual_mlp, vocab: 1, width: 1, layers: 1, moe: {experts: 2, top_k: 1, inner: 1}",
                            "vocab: 2, width: 2, layers: 2, heads: 1, residual: deepnorm, norm_eps: 0",
                            "vocab: 5, width: 2, layers: 2, heads: 1, residual: hc",
                            "vocab: 9, width: 8, layers: 1, heads: 1, scaling: {kind: mup, width_mult: 1e-4, "
                            "embedding_mult: 1e30, residual_mult: 1e30}"}) {
    for (const std::string precision : {"fp32", "bf16"})
      expect_pass({fmt::format("model={{{}}}", model), "train.precision=" + precision});
  }
}

class PlantedFault : public SelfTest {
 protected:
  void SetUp() override {
    if (gpu_device() != "emulated") GTEST_SKIP() << "faults are planted in the emulated device";
    SelfTest::SetUp();
  }
};

TEST_F(PlantedFault, TheSlowerAttentionIsNone) {
  emulate("CUDNN", "0");
  expect_pass(kPacked, "2b", tests_all_miniatures() ? std::optional(train::kFullMiniature) : std::nullopt);
}

TEST_F(PlantedFault, AnyOneWrongLaunchIsCaught) {
  const Overrides recipe = kRouted + Overrides{"model.layers=1", "model.widths=[24]"};
  emulate("CUTLASS", "0");
  const int64_t first = emulated_counts().launches;
  expect_pass(recipe);
  const int64_t launches = emulated_counts().launches - first;
  ASSERT_GT(launches, 30);
  emulate("FAULT", "kernel");
  for (int64_t launch = 1; launch <= launches; launch += tests_all_miniatures() ? 1 : 3) {
    emulate("FAULTY_LAUNCH", std::to_string(emulated_counts().launches + launch));
    EXPECT_TRUE(result_of(recipe).failure) << "launch " << launch << " of " << launches;
  }
}

TEST_F(PlantedFault, AFailureNamesItsOp) {
  for (const auto& [fault, op] :
       {std::pair("kernel", ": embed in embedding: "), std::pair("cublaslt", ": matmul in model.layers.0.self_attn: "),
        std::pair("cudnn", ": attend_backward in the backward pass of model.layers.0.self_attn: ")}) {
    emulate("FAULT", fault);
    const std::string failure = result_of(kRouted + kPacked).failure.value_or("none");
    EXPECT_NE(failure.find(op), std::string::npos) << failure;
  }
}

TEST_F(PlantedFault, AWrongGroupedMatmulIsSwitchedOff) {
  expect_pass(kRouted);
  EXPECT_TRUE(takes_grouped_kernel());
  emulate("FAULT", "cutlass");
  const train::SelfTestResult result = result_of(kRouted);
  EXPECT_EQ(result.failure.value_or(""), "");
  EXPECT_NE(result.warning.value_or("").find("grouped_matmul in the weight gradients of"), std::string::npos);
  EXPECT_FALSE(takes_grouped_kernel());
}

// An op chooses the larger of two scores that lie `gap` apart, and the tested back end errs by twice that.
bool chooses_alike(float gap) {
  const auto reference = device::cpu::make_backend();
  const auto tested = device::cpu::make_backend();
  model::Unit unit;
  const model::Ref scores = unit.statistics(2);
  const auto fill = [=](const model::Pass& pass, device::Tensor to) {
    pass.stream.upload(to, std::array{0.5F, 0.5F + gap}.data());
  };
  const auto choose = [&](const model::Pass& pass, device::Tensor choice, device::Tensor from) {
    std::array<float, 2> values{};
    pass.stream.download(values.data(), from);
    const int32_t larger = values[0] + (&pass.stream == &tested->stream() ? 2 * gap : 0) > values[1] ? 1 : 2;
    pass.stream.upload(choice, &larger);
  };
  unit.forward = {model::phase("fill", fill, scores), model::phase("choose", choose, unit.indices(1), scores)};
  return !train::Comparison{*reference, *tested, {}, [] {}}.run(unit);
}

TEST(Comparison, OnlyANearTieMayGoEitherWay) {
  EXPECT_TRUE(chooses_alike(2e-7F));
  EXPECT_FALSE(chooses_alike(1e-4F));
}

TEST(Miniature, EightRanksTakeAllHeadSizesInSmallUnits) {
  const train::RunSettings run = settings_of("3b", {"device=cuda"});
  std::set<int64_t> untested;
  for (const int64_t size : run.model.head_sizes) untested.insert(round_up(size, 8));
  for (int rank = 0; rank < 8; ++rank) {
    const std::vector<model::Unit> units = train::make_miniature(run, train::kFullMiniature, rank).units;
    EXPECT_LE(units.size(), 13);
    for (const model::Unit& unit : units) {
      EXPECT_LE(train::ArenaLayout(unit).bytes, 128 << 20);
      if (unit.layer >= 0 && unit.position % 2 == 0) untested.erase(round_up(run.model.head_sizes[unit.layer], 8));
    }
  }
  EXPECT_EQ(untested, std::set<int64_t>{});
}

}  // namespace
}  // namespace cinch::test
