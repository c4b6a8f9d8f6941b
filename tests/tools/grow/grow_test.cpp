#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "device/cpu/backend.h"
#include "io/checkpoint/checkpoint.h"
#include "tools/analyze/depth/forward_pass.h"
#include "tools/grow/operation.h"

namespace cinch::tools::grow {
namespace {

constexpr int64_t kInputs = 4;

// h_L for each token of the vocabulary.
std::vector<float> last_stream(const SourceModel& source) {
  const std::unique_ptr<device::Backend> backend = device::cpu::make_backend();
  depth::LoadedModel model{
      source.architecture.model(), {*backend, {.tokens = kInputs, .sequence = kInputs}}, [](double /*flops*/) {}};
  std::vector<device::Memory> weights;
  weights.reserve(source.architecture.parameters().size());
  for (const auto& [name, parameter] : source.architecture.parameters()) {
    const Box whole = parameter.shape.whole();
    std::byte* const data = weights.emplace_back(backend->allocate(whole.size() * device::kF32Bytes, "weights")).get();
    source.read(io::kWeightsState, name, whole, std::span(reinterpret_cast<float*>(data), whole.size()));
    model.weights[name] = data;
  }
  std::vector<int32_t> tokens(kInputs);
  std::iota(tokens.begin(), tokens.end(), 0);
  depth::ForwardPass pass(model);
  pass.start({tokens});
  pass.run_rest();
  return pass.state().values;
}

// The tolerance is the law's own, which is of first order in 1 / L. Rounding in f32 is 10^4 times smaller.
TEST(Grow, T8GluingAllPairsMovesTheStreamByTheRootOfOneOver8L) {
  constexpr int64_t kWidth = 256;
  constexpr uint64_t kNetworks = 100;
  for (const int64_t layers : {8, 32, 128}) {
    const Architecture architecture(parse_settings(
        fmt::format("model: {{kind: residual_mlp, vocab: {}, width: {}, layers: {}, mlp_inner: {}, activation: relu, "
                    "norm: false, final_norm: false, scaling: {{kind: sliding}}}}",
                    kInputs, kWidth, layers, kWidth / layers),
        "test"));
    uint64_t seed = 0;
    const SourceModel fresh{architecture, [&](const std::string& /*state*/, const std::string& name, const Box& box,
                                              std::span<float> values) {
                              initial_values(architecture.parameters().at(name), seed, box, values);
                            }};
    const SourceModel glued = remapped(fresh, glue(fresh, {operators().front(), "all"}), 0, 0);
    ASSERT_EQ(glued.architecture.model().layers(), layers / 2);
    double moved = 0;
    double size = 0;
    for (; seed < kNetworks; ++seed) {
      const std::vector<float> before = last_stream(fresh);
      const std::vector<float> after = last_stream(glued);
      for (size_t i = 0; i < before.size(); ++i) {
        moved += std::pow(after[i] - before[i], 2);
        size += std::pow(before[i], 2);
      }
    }
    const double expected = 1 / std::sqrt(8 * static_cast<double>(layers));
    EXPECT_NEAR(std::sqrt(moved / size), expected, 0.15 * expected) << layers << " layers";
    RecordProperty(fmt::format("change_at_{}", layers), fmt::format("{:.4f}", std::sqrt(moved / size)));
  }
}

}  // namespace
}  // namespace cinch::tools::grow
