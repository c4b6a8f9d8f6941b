#include <cmath>
#include <numeric>

#include "core/text.h"
#include "tests/parallel/on_ranks.h"

namespace cinch::test {
namespace {

Overrides mixture(int experts, int top_k, double aux_weight = 0.01) {
  return {"model.mlp_ratio=null", "model.layers=2", "model.widths=[24, 16]",
          fmt::format("model.moe={{experts: {}, top_k: {}, inner: 7, aux_weight: {}}}", experts, top_k, aux_weight)};
}

Overrides layout(int pipeline, int tensor, int expert) {
  return {fmt::format("parallel.pipeline={}", pipeline), fmt::format("parallel.tensor={}", tensor),
          fmt::format("parallel.expert={}", expert)};
}

bool is_router(const std::string& name) { return name.ends_with("mlp.gate.weight"); }

// Equal logits, whose ties all go to the first experts.
void flatten_routers(const Rig& rig) {
  for (const parallel::Block& block : rig.blocks()) {
    if (is_router(rig.name_of(block))) rig.fill(rig.executor().weights(block), 0);
  }
}

TEST(Experts, TheRoutersGradientIsTheSameUnderDataAndTensorParallelism) {
  const Overrides four{"train.batch=4"};
  for (const auto& [replicas, tensor] : {std::pair(1, 2), std::pair(4, 1), std::pair(4, 2)}) {
    expect_matches_one_rank(replicas * tensor, mixture(4, 2) + four, layout(1, tensor, 1));
  }
  // The router's loss moves that gradient by far more than those comparisons allow.
  const Scratch scratch;
  const auto gradient = [&](double aux_weight) {
    Rig rig(tiny_run(scratch, mixture(4, 2, aux_weight) + four));
    rig.trainer.compute_gradients();
    return rig.whole(parallel::kGradients).at("model.layers.0.mlp.gate.weight");
  };
  EXPECT_GT((gradient(0.01) + -1 * gradient(0)).norm(), 5e-3 * gradient(0).norm());
}

TEST(Experts, TheirGradientsAreTheSameAtEveryDegree) {
  for (const auto& [ranks, expert] : {std::pair(2, 1), std::pair(2, 2), std::pair(4, 2), std::pair(4, 4)}) {
    expect_matches_one_rank(ranks, mixture(4, 2), layout(1, 1, expert));
  }
}

TEST(Experts, TwentyTwoGoOnFourRanksAndOnEight) {
  for (const int ranks : {4, 8}) expect_matches_one_rank(ranks, mixture(22, 3), layout(1, 1, ranks), ranks == 4);
}

TEST(Experts, ComposeWithEveryScheduleRecomputationAndTensorGroups) {
  int turn = 0;
  for (const std::string schedule : parallel::kScheduleNames) {
    const int tensor = 1 + turn % 2;
    const Overrides choices{
        "parallel.schedule=" + schedule, fmt::format("train.recompute={}", parallel::kRecomputeNames.at(turn % 3)),
        fmt::format("parallel.vocab={}", turn > 2), fmt::format("parallel.shard_optimizer={}", turn != 2)};
    expect_matches_one_rank(turn == 2 ? 8 : 4 * tensor, mixture(5, 2), layout(2, tensor, 2) + choices);
    ++turn;
  }
}

TEST(Experts, EveryTokenMayPickTheFirst) {
  const Overrides recipe = mixture(4, 1) + Overrides{"optimizer={kind: sgd, lr: 0.05}"};
  for (const int ranks : {2, 4}) {
    on_ranks(ranks, recipe + layout(1, 1, ranks), [&](Rig& rig, const Scratch& scratch) {
      Rig one(tiny_run(scratch, recipe));
      flatten_routers(rig);
      flatten_routers(one);
      expect_same_step(rig, one);

      flatten_routers(rig);
      const io::ExpertMetrics metrics = *rig.step().experts;
      EXPECT_EQ(metrics.load, std::vector(2, std::vector<int64_t>{56, 0, 0, 0}));
      EXPECT_EQ(std::pair(metrics.imbalance, metrics.unused), (std::pair<double, int64_t>(4, 6)));
      EXPECT_NEAR(metrics.router_entropy, std::log(4), 1e-6);
      for (const parallel::Block& block : rig.blocks()) {
        const std::string& name = rig.name_of(block);
        if (name.find(".experts.") == std::string::npos) continue;
        EXPECT_EQ(rig.download(rig.executor().gradient(block)).norm() > 0,
                  name.find(".experts.0.") != std::string::npos)
            << name;
      }
    });
  }
}

// The loss is linear in p, so counts over two replicas give what one micro-batch of both their sequences does.
TEST(Experts, BalanceOverReplicasEqualsOneLargerMicroBatch) {
  const Overrides recipe = mixture(5, 2, 0.5) + Overrides{"train.batch=2", "optimizer={kind: sgd, lr: 0.05}"};
  for (const int expert : {1, 2}) {
    const Overrides joint{"model.moe.balance=replicas", expert == 2 ? "train.recompute=full" : "train.recompute=none"};
    on_ranks(4, recipe + layout(2, 1, expert) + joint, [&](Rig& rig, const Scratch& scratch) {
      Rig one(tiny_run(scratch, recipe + Overrides{"train.micro_batch=2"}));
      expect_same_step(rig, one);
    });
  }
}

TEST(Experts, ValidationAndRecomputationLeaveTheMetricsAlone) {
  const Overrides job = mixture(5, 2) + layout(1, 1, 2) + Overrides{"data.split=0.2", "train.valid_sequences=5"};
  std::vector<io::ExpertMetrics> seen;
  for (const char* recompute : {"train.recompute=none", "train.recompute=full"}) {
    on_ranks(2, job + Overrides{recompute}, [&](Rig& rig, const Scratch& /*scratch*/) {
      rig.step();
      if (!seen.empty()) rig.trainer.validate();
      seen.push_back(*rig.step().experts);
    });
  }
  if (seen.empty()) return;
  EXPECT_EQ(std::tie(seen[0].aux_loss, seen[0].router_entropy, seen[0].load),
            std::tie(seen[1].aux_loss, seen[1].router_entropy, seen[1].load));
  EXPECT_EQ(std::accumulate(seen[1].load[0].begin(), seen[1].load[0].end(), int64_t{0}), 2 * 56);
}

}  // namespace
}  // namespace cinch::test
