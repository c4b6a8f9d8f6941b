#include "optim/schedule.h"

#include <cmath>

#include "tests/support/runs.h"

namespace cinch::test {
namespace {

// At a peak of 2, over 10 steps.
void expect_rates(const std::string& schedule, const std::map<int64_t, double>& rates) {
  Settings settings(parse_settings("optimizer: {lr: 2, schedule: " + schedule + "}", "run.yaml"),
                    optim::Schedule::keys());
  const optim::Schedule read = optim::Schedule::read(settings, 10);
  for (const auto& [finished, lr] : rates) {
    EXPECT_NEAR(read.lr(finished), lr, 1e-12) << schedule << " at " << finished;
  }
}

TEST(Schedule, Constant) {
  expect_rates("{}", {{0, 2}, {9, 2}});
  expect_rates("{warmup: 4}", {{0, 0}, {1, 0.5}, {4, 2}, {9, 2}});
}

TEST(Schedule, PowerWarmsUpToItsOwnCurve) {
  expect_rates("{kind: power, warmup: 4, a: 4, b: -0.5, c: 4}", {{0, 0}, {2, 0.5}, {4, 1}, {9, 2.0 / 3}});
  expect_rates("{kind: power, a: 12, b: -0.5, c: 9}", {{0, 2}, {3, 2}, {9, 4.0 / 3}});
}

TEST(Schedule, Cosine) {
  expect_rates("{kind: cosine, warmup: 2, final_ratio: 0.25}", {{1, 1}, {2, 2}, {6, 1.25}, {10, 0.5}});
  expect_rates("{kind: cosine, warmup: 20}", {{5, 0.5}});
}

TEST(Schedule, WarmupStableDecay) {
  expect_rates("{kind: wsd, warmup: 2, decay: 4}", {{1, 1}, {2, 2}, {6, 2}, {7, 1.5}, {9, 0.5}});
  expect_rates("{kind: wsd, warmup: 6, decay: 100, final_ratio: 0.5}", {{3, 1}, {6, 2}, {8, 1.5}});
}

TEST(Optimizer, DecaysByEachTensorsOwnRateAndSparesGains) {
  const Scratch scratch;
  for (const bool decay_norms : {false, true}) {
    Rig rig(tiny_run(scratch, {"model.scaling={kind: mup, width_mult: 4}", "optimizer.lr=0.5",
                               "optimizer.weight_decay=0.5", fmt::format("optimizer.decay_norms={}", decay_norms)}));
    const Tensors before = rig.whole(parallel::kWeights);
    // No backward pass, so every gradient is zero.
    rig.trainer.update();
    const Tensors after = rig.whole(parallel::kWeights);
    const auto kept = [&](const char* name) { return after.at(name).norm() / before.at(name).norm(); };
    EXPECT_NEAR(kept("lm_head.weight"), 0.75, 1e-6);
    EXPECT_NEAR(kept("model.layers.1.mlp.down_proj.weight"), 1 - 0.25 / 4, 1e-6);
    EXPECT_NEAR(kept("model.norm.weight"), decay_norms ? 0.75 : 1, 1e-6);
  }
}

TEST(Optimizer, SgdDoesNotDampenItsFirstStep) {
  const Scratch scratch;
  Rig rig(tiny_run(scratch, {"optimizer={kind: sgd, lr: 0.125, momentum: 0.5, dampening: 0.75, clip: 0}"}));
  for (const double expected : {1 - 0.125, 1 - 0.125 - 0.125 * (0.5 + 0.25)}) {
    for (const parallel::Block& block : rig.blocks()) rig.fill(rig.executor().gradient(block), 1);
    rig.trainer.update();
    EXPECT_EQ(rig.whole(parallel::kWeights).at("model.norm.weight").at(0, 0), expected);
  }
}

}  // namespace
}  // namespace cinch::test
