#include <numeric>

#include "core/text.h"
#include "parallel/view/view.h"
#include "tests/support/runs.h"

namespace cinch::test {
namespace {

using parallel::Plan;

// The figures were computed apart from cinch, from 8w^2 + 2Sw for attention, 24w^2 for the MLP and 2Vd for the head.
TEST(Plan, BalancesAndRoutesThePresets) {
  struct Row {
    std::string preset;
    int stages;
    double even, balanced;
    std::string cuts;
    int64_t stage_to_stage, with_bypass;
  };
  for (const Row& row : {Row{"2b", 4, 1.903, 1.040, "[4, 11.5, 37]", 9120, 7104},
                         Row{"2b", 8, 2.456, 1.070, "[1.5, 3.5, 6, 10, 18, 36.5, 39.5]", 21280, 16832},
                         Row{"3b", 8, 2.716, 1.155, "[0.5, 3, 6, 10.5, 22, 37.5, 40]", 21280, 17376},
                         Row{"500m", 8, 3.023, 1.422, "[0.5, 1, 2, 4, 9, 22, 24]", 12320, 10432},
                         Row{"200m", 4, 2.083, 1.215, "[1, 6, 16]", 3456, 3264}}) {
    const Overrides base{fmt::format("parallel.pipeline={}", row.stages), "train.batch=8", "parallel.cost=flops"};
    EXPECT_NEAR(plan_of(row.preset, base + Overrides{"parallel.partition=even"}).imbalance(), row.even, 5e-4);
    const Plan balanced = plan_of(row.preset, base);
    EXPECT_NEAR(balanced.imbalance(), row.balanced, 5e-4);
    EXPECT_LE(parallel::stream_values(balanced), row.with_bypass);
    const Overrides given = base + Overrides{"parallel.partition=" + row.cuts};
    EXPECT_EQ(parallel::stream_values(plan_of(row.preset, given)), row.with_bypass);
    EXPECT_EQ(parallel::stream_values(plan_of(row.preset, given + Overrides{"parallel.bypass=false"})),
              row.stage_to_stage);
  }
}

TEST(Plan, PlacesThirtyLayersOnFourStagesOnceEach) {
  const Overrides model{"model.layers=30", "model.widths=null"};
  for (const std::string partition : {"balanced", "even"}) {
    const Plan plan = plan_of(
        "", model + Overrides{"parallel.pipeline=4", "parallel.vocab=false", "parallel.partition=" + partition});
    std::vector<int> positions;
    int64_t held = 0;
    for (const parallel::StageUnits& per_rank : plan.replica_at(0).units) {
      for (const model::Unit& unit : per_rank[0]) positions.push_back(unit.position);
    }
    for (int rank = 0; rank < 4; ++rank) held += parallel::kept_values(plan, rank);
    std::vector<int> expected(62);
    std::iota(expected.begin(), expected.end(), -1);
    expected.push_back(60);  // The final norm and the head.
    EXPECT_EQ(positions, expected);
    EXPECT_EQ(held, plan_of("", model).parameter_count());
  }
}

std::vector<parallel::Block> owned_blocks(const Plan& plan, int rank) {
  std::vector<parallel::Block> blocks = blocks_of(plan, shares_of(plan, rank));
  std::erase_if(blocks, [](const parallel::Block& block) { return !block.is_owned; });
  return blocks;
}

TEST(Plan, EveryElementHasOneOwner) {
  for (uint64_t seed = 0; seed < 100; ++seed) {
    const Plan plan = drawn_plan(seed);
    std::vector<std::vector<Box>> owned(plan.parameters.size());
    int64_t values = 0;
    for (int rank = 0; rank < plan.layout.ranks(); ++rank) {
      for (const parallel::Block& block : owned_blocks(plan, rank)) {
        ASSERT_TRUE(plan.parameters[block.parameter].shape.whole().contains(block.box)) << seed;
        for (const Box& other : owned[block.parameter]) ASSERT_TRUE(intersect(other, block.box).empty()) << seed;
        owned[block.parameter].push_back(block.box);
        values += block.box.size();
      }
    }
    EXPECT_EQ(values, plan.parameter_count()) << seed;
  }
}

TEST(Plan, ReplicasShareTheOptimizerEvenlyInFewCollectives) {
  for (const int ranks : {8, 56, 1024}) {
    const Plan plan = plan_of(
        "2b",
        {"device=cuda", "parallel.pipeline=1", "parallel.tensor=1", "parallel.shard_weights=1", "train.batch=1024"},
        ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      int64_t owned = 0;
      for (const parallel::Block& block : owned_blocks(plan, rank)) owned += block.box.size();
      ASSERT_LE(owned * ranks, 1.05 * plan.parameter_count()) << rank << " of " << ranks;
    }
    EXPECT_LT(plan.simulation.pipeline_ranks[0].collectives, 100) << ranks;
  }
}

TEST(Plan, ALargeJobBuildsOnlyTheReplicasThatDiffer) {
  const Plan plan =
      plan_of("",
              {"model.mlp_ratio=null", "model.moe={experts: 70, top_k: 1, inner: 8}", "parallel.expert=64",
               "parallel.pipeline=1", "parallel.tensor=1", "train.batch=4096", "optimizer.kind=muon"},
              4096);
  const std::vector<int64_t> bytes = parallel::rank_bytes(plan);
  parallel::plan_json(plan, bytes, "cpu");
  EXPECT_EQ(plan.built_replicas.size(), 2);
  for (const int rank : {5, 6, 69, 4095}) EXPECT_EQ(bytes[rank], parallel::make_rank_plan(plan, rank).bytes()) << rank;
}

TEST(Layout, RefusesWithTheRule) {
  const auto refused = [](const Overrides& overrides, int ranks, const std::vector<std::string>& parts) {
    return refuses([&] { plan_of("", overrides, ranks); }, parts);
  };
  EXPECT_TRUE(
      refused({"parallel.pipeline=2", "parallel.tensor=1"}, 3, {"2 ranks per replica", "has 3", "mpirun -n 4"}));
  EXPECT_TRUE(refused({"parallel.pipeline=1", "parallel.tensor=1"}, 9, {"train.batch", "at least 9", "8 ranks"}));
  EXPECT_TRUE(refused({"parallel.shard_weights=3"}, 4, {"parallel.shard_weights", "must divide the replicas"}));
  EXPECT_TRUE(refused({"parallel.tensor=5"}, 5, {"model.heads is 4"}));
  EXPECT_TRUE(refused({"parallel.pipeline=11"}, 11, {"at most 10 stages"}));
  EXPECT_TRUE(refused({"parallel.pipeline=5", "parallel.partition=even"}, 5, {"at most 4 stages"}));
  EXPECT_TRUE(refused({"parallel.partition=[2, 2]"}, 3, {"must increase"}));
  EXPECT_TRUE(refused({"parallel.partition=[1.25]"}, 2, {"half layers"}));
  EXPECT_TRUE(refused({"parallel.pipeline=3", "parallel.partition=[2]"}, 3, {"2 cuts"}));
  EXPECT_TRUE(refused({"parallel.pipeline=3", "parallel.tensor=[1, 2]"}, 3, {"each of the 3 stages"}));
  EXPECT_TRUE(refused({"parallel.pipeline=6", "parallel.schedule=v"}, 6, {"at most 10 stages", "needs 12"}));
  EXPECT_TRUE(refused({"parallel.pipeline=2", "parallel.schedule=v", "parallel.partition=[2]"}, 2, {"3 cuts"}));
  EXPECT_TRUE(refused({"parallel.schedule=1f1b", "parallel.chunks=2"}, 2, {"parallel.chunks", "interleaved"}));
  EXPECT_TRUE(refused({"parallel.schedule=gpipe", "parallel.in_flight=2"}, 2, {"parallel.in_flight"}));
  EXPECT_TRUE(refused({"parallel.pipeline=2", "train.recompute=[full, none, none]"}, 2, {"a list of 2"}));
  EXPECT_TRUE(refused({"parallel.vocab=head", "model.tie_embeddings=true"}, 2, {"parallel.vocab", "tied"}));
  const Overrides sparse{"model.mlp_ratio=null", "model.moe={experts: 3, top_k: 1, inner: 8}"};
  EXPECT_TRUE(refused({"parallel.expert=2"}, 2, {"no experts"}));
  EXPECT_TRUE(refused(sparse + Overrides{"parallel.expert=4"}, 4, {"at most 3"}));
  EXPECT_TRUE(refused(sparse + Overrides{"parallel.expert=3"}, 4, {"must divide the replicas", "multiple of 3"}));
  EXPECT_TRUE(refused(sparse + Overrides{"parallel.expert=3"}, 3, {"train.batch", "multiple of 3", "parallel.expert"}));
  EXPECT_TRUE(refused(sparse + Overrides{"model.moe.balance=replicas", "parallel.pipeline=1", "parallel.tensor=1"}, 3,
                      {"train.batch", "multiple of 3", "balance"}));
  EXPECT_TRUE(refused({"parallel.memory=1e-5"}, 2, {"parallel.memory", "leanest"}));
}

}  // namespace
}  // namespace cinch::test
