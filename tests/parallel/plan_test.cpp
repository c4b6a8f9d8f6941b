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
    for (const parallel::StageUnits& per_rank : plan.units) {
      for (const model::Unit& unit : per_rank[0]) positions.push_back(unit.position);
    }
    for (const parallel::LocalShards& holding : plan.local_shards) held += holding.values;
    std::vector<int> expected(62);
    std::iota(expected.begin(), expected.end(), -1);
    expected.push_back(60);  // The final norm and the head.
    EXPECT_EQ(positions, expected);
    EXPECT_EQ(held, plan_of("", model).parameter_count());
  }
}

TEST(Plan, EveryElementHasOneOwnerThatHoldsIt) {
  for (uint64_t seed = 0; seed < 100; ++seed) {
    const Plan plan = drawn_plan(seed);
    std::vector<int64_t> owned(plan.parameters.size());
    for (const parallel::Block& block : plan.blocks) {
      owned[block.parameter] += block.box.size();
      const auto& part = plan.shards_of(block.owner).part_of(plan.parameters[block.parameter].shape.name, block.box);
      EXPECT_TRUE(part.box.contains(block.box) && part.contributes) << seed;
      const auto overlaps = [&](const auto& other) {
        return other.parameter == block.parameter && !intersect(other.box, block.box).empty();
      };
      EXPECT_EQ(std::count_if(plan.blocks.begin(), plan.blocks.end(), overlaps), 1) << seed;
    }
    for (size_t i = 0; i < owned.size(); ++i) EXPECT_EQ(owned[i], plan.parameters[i].shape.whole().size()) << seed;
  }
}

TEST(Plan, ReplicasShareTheOptimizerEvenly) {
  const Plan plan = plan_of("200m", {"parallel.pipeline=1", "parallel.tensor=1"}, 8);
  std::vector<int64_t> owned(8);
  for (const parallel::Block& block : plan.blocks) {
    EXPECT_LE(block.box.size(), device::kCpuTraits.block_values);
    owned[block.owner] += block.box.size();
  }
  const auto [least, most] = std::minmax_element(owned.begin(), owned.end());
  EXPECT_LE(*most - *least, device::kCpuTraits.block_values);
}

TEST(Layout, RefusesWithTheRule) {
  const auto refused = [](const Overrides& overrides, int ranks, const std::vector<std::string>& parts) {
    return refuses([&] { plan_of("", overrides, ranks); }, parts);
  };
  EXPECT_TRUE(
      refused({"parallel.pipeline=2", "parallel.tensor=1"}, 3, {"2 ranks per replica", "has 3", "mpirun -n 4"}));
  EXPECT_TRUE(refused({"parallel.pipeline=1", "parallel.tensor=1"}, 3, {"train.batch", "multiple of 3"}));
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
  EXPECT_TRUE(refused({"parallel.memory=1e-5"}, 2, {"parallel.memory", "leanest"}));
}

}  // namespace
}  // namespace cinch::test
