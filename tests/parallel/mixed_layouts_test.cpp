#include "tests/parallel/on_ranks.h"

namespace cinch::test {
namespace {

// Each rank is of its own kind. Messages cost nothing, so that the shares follow the speeds alone.
std::string machine_with(const Scratch& scratch, const std::vector<double>& speeds) {
  parallel::Machine machine = *parallel::built_in_machine(is_emulated() ? "h100" : "cpu");
  machine.inside = {0, 1e18, 1e18, 1e18};
  for (const double speed : speeds) machine.kinds.push_back({.name = "rank", .ranks = 1, .relative_speed = speed});
  return "parallel.machine=" + scratch.write("machine.json", parallel::machine_json(machine)).string();
}

TEST(MixedLayouts, AFastReplicaTakesMoreOfTheBatch) {
  const Scratch scratch;
  const Overrides layout{machine_with(scratch, {1, 6, 1}), "parallel.pipeline=1", "parallel.tensor=1",
                         "train.micro_batch=1"};
  on_ranks(3, layout, [](Rig& rig, const Scratch& /*scratch*/) {
    EXPECT_EQ(rig.plan.layout.shares, (std::vector{1, 6, 1}));
  });
  expect_matches_one_rank(3, {}, layout);
}

TEST(MixedLayouts, UnequalSharesSuitPipelinesShardsAndExperts) {
  const Scratch scratch;
  const Overrides job{machine_with(scratch, {1, 1, 1, 1, 4, 4, 4, 4}), "train.micro_batch=1", "parallel.tensor=1"};
  const Overrides dense{"train.batch=20", "model.tie_embeddings=true"};
  const Overrides sparse{"train.batch=20", "model.mlp_ratio=null", "model.moe={experts: 4, top_k: 2, inner: 8}"};
  const auto check = [&](const Overrides& recipe, const Overrides& layout) {
    on_ranks(kRanks, recipe + job + layout, [](Rig& rig, const Scratch& /*scratch*/) {
      EXPECT_GE(rig.plan.micro_batches_of(kRanks - 1).size(), 3 * rig.plan.micro_batches_of(0).size());
    });
    expect_matches_one_rank(kRanks, recipe, job + layout);
  };
  check(dense, {"parallel.pipeline=2", "parallel.schedule=v", "parallel.shard_weights=2"});
  if (is_emulated()) return;
  check(dense, {"parallel.pipeline=1", "parallel.context=2"});
  check(dense, {"parallel.pipeline=4", "parallel.schedule=zero_bubble", "parallel.vocab=true"});
  check(sparse, {"parallel.pipeline=2", "parallel.expert=2", "parallel.shard_weights=1"});
}

}  // namespace
}  // namespace cinch::test
