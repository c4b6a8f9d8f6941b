#include "parallel/plan/machine.h"

#include <cmath>

#include "parallel/plan/fit.h"
#include "tests/support/runs.h"

namespace cinch::test {
namespace {

using parallel::Machine;
using parallel::Plan;
using parallel::Work;

TEST(Machine, ReadsBackFromItsJson) {
  for (const std::string& name : parallel::built_in_machines()) {
    const Machine machine = *parallel::built_in_machine(name);
    const Machine read = parallel::parse_machine(parallel::machine_json(machine));
    EXPECT_EQ(std::tuple(read.name, read.on_gpu, read.memory, read.ranks_per_node, read.between.sum),
              std::tuple(name, machine.on_gpu, machine.memory, machine.ranks_per_node, machine.between.sum));
    for (int kind = 0; kind < parallel::kOpKinds; ++kind) {
      const Work work{1, 1e9, 1e6};
      EXPECT_DOUBLE_EQ(work.dot(read.speeds[0].seconds.at(kind)), work.dot(machine.speeds[0].seconds.at(kind)));
    }
  }
}

TEST(Machine, ADamagedDescriptionIsRefusedOrStillPlans) {
  const std::string text = parallel::machine_json(*parallel::built_in_machine("cpu"));
  const Scratch scratch;
  int refused = 0;
  for (uint64_t seed = 0; seed < 300; ++seed) {
    const Random random(seed, "damage");
    std::string damaged = text;
    damaged[random.bits(0) % text.size()] = "0-9e[\"x "[random.bits(1) % 8];
    try {
      const Plan plan = plan_of("", {"parallel.machine=" + scratch.write("machine.json", damaged).string()}, 2);
      EXPECT_TRUE(std::isfinite(plan.simulation.seconds) && plan.simulation.seconds > 0) << seed;
    } catch (const InputError& error) {
      ++refused;
      EXPECT_NE(std::string(error.what()).find("machine.json"), std::string::npos);
    }
  }
  EXPECT_GT(refused, 100);
}

TEST(Machine, TakesTheSpeedOfTheNearestConditions) {
  Machine machine{.cores = 8, .speeds = {{.threads = 1}, {.threads = 1, .neighbours = 7}, {.threads = 8}}};
  for (size_t index = 0; index < 3; ++index)
    machine.speeds[index].seconds[0].flops = 8.0 * static_cast<double>(index + 1);
  const auto seconds = [&](int threads, int ranks) {
    return machine.speed(device::DType::F32, threads, ranks)->seconds[0].flops;
  };
  EXPECT_EQ(seconds(1, 1), 8);
  EXPECT_EQ(seconds(0, 8), 16);
  EXPECT_EQ(seconds(0, 1), 24);
  EXPECT_EQ(seconds(4, 1), 48);
  EXPECT_EQ(seconds(1, 16), 32);
  EXPECT_FALSE(machine.speed(device::DType::BF16, 1, 1));
}

TEST(Machine, TheFitFindsExactRatesAndNeverNegativeOnes) {
  const Work truth{2e-6, 1e-11, 1e-10};
  std::vector<parallel::Timing> timings;
  for (const double rows : {8, 64, 512}) {
    for (const double width : {16, 96, 640}) {
      const Work work{1, 2 * rows * width * width, 4 * (2 * rows + width) * width};
      timings.push_back({work, work.dot(truth)});
    }
  }
  const Work fitted = parallel::fit_seconds(timings);
  EXPECT_NEAR(fitted.calls / truth.calls, 1, 1e-6);
  EXPECT_NEAR(fitted.flops / truth.flops, 1, 1e-6);
  EXPECT_NEAR(fitted.bytes / truth.bytes, 1, 1e-6);
  const Work steep = parallel::fit_seconds(std::vector<parallel::Timing>{{{1, 0, 1}, 1}, {{1, 0, 2}, 5}});
  EXPECT_EQ(steep.calls, 0);
  EXPECT_DOUBLE_EQ(steep.bytes, 2);
}

}  // namespace
}  // namespace cinch::test
