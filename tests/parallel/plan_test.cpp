#include <bit>
#include <cmath>
#include <numeric>

#include "core/text.h"
#include "parallel/plan/partition.h"
#include "tests/support/runs.h"

namespace cinch::test {
namespace {

using parallel::Plan;

double heaviest(const std::vector<int64_t>& costs, const std::vector<int64_t>& degrees, std::vector<int> cuts) {
  cuts.insert(cuts.begin(), 0);
  cuts.push_back(static_cast<int>(costs.size()));
  double load = 0;
  for (size_t stage = 0; stage < degrees.size(); ++stage) {
    if (cuts[stage] >= cuts[stage + 1]) return INFINITY;
    const double cost = std::accumulate(costs.begin() + cuts[stage], costs.begin() + cuts[stage + 1], 0.0);
    load = std::max(load, cost / static_cast<double>(degrees[stage]));
  }
  return load;
}

double brute_force(const std::vector<int64_t>& costs, const std::vector<int64_t>& degrees) {
  double best = INFINITY;
  for (unsigned chosen = 0; chosen < 1U << (costs.size() - 1); ++chosen) {
    if (std::popcount(chosen) + 1 != std::ssize(degrees)) continue;
    std::vector<int> cuts;
    for (int cut = 1; cut < std::ssize(costs); ++cut) {
      if ((chosen >> (cut - 1) & 1U) != 0) cuts.push_back(cut);
    }
    best = std::min(best, heaviest(costs, degrees, cuts));
  }
  return best;
}

int64_t traffic(const Plan& plan) {
  int64_t values = 0;
  for (const parallel::Route& route : plan.routing.routes) values += route.values_per_token();
  return values;
}

TEST(Partition, EqualsBruteForce) {
  for (uint64_t seed = 0; seed < 500; ++seed) {
    const Random random(seed, "partition");
    std::vector<int64_t> costs(1 + random.bits(0) % 11);
    std::vector<int64_t> degrees(1 + random.bits(1) % costs.size());
    for (size_t i = 0; i < costs.size(); ++i) {
      costs[i] = static_cast<int64_t>(random.bits(10 + i) % (seed % 2 == 0 ? 4 : 1000));
    }
    for (size_t i = 0; i < degrees.size(); ++i) {
      degrees[i] = 1 + static_cast<int64_t>(random.bits(30 + i) % (1 + seed % 3));
    }
    EXPECT_EQ(heaviest(costs, degrees, parallel::balanced_cuts(costs, degrees)), brute_force(costs, degrees)) << seed;
  }
}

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
                         Row{"500m", 8, 3.023, 1.422, "[0.5, 1, 2, 4, 9, 22, 24]", 12320, 10432},
                         Row{"200m", 4, 2.083, 1.215, "[1, 6, 16]", 3456, 3264}}) {
    const Overrides base{fmt::format("parallel.pipeline={}", row.stages), "train.batch=8"};
    EXPECT_NEAR(plan_of(row.preset, base + Overrides{"parallel.partition=even"}).imbalance(), row.even, 5e-4);
    EXPECT_NEAR(plan_of(row.preset, base).imbalance(), row.balanced, 5e-4);
    const Overrides given = base + Overrides{"parallel.partition=" + row.cuts};
    EXPECT_EQ(traffic(plan_of(row.preset, given)), row.with_bypass);
    EXPECT_EQ(traffic(plan_of(row.preset, given + Overrides{"parallel.bypass=false"})), row.stage_to_stage);
  }
}

TEST(Plan, PlacesThirtyLayersOnFourStagesOnceEach) {
  const Overrides model{"model.layers=30", "model.widths=null"};
  for (const std::string partition : {"balanced", "even"}) {
    const Plan plan = plan_of("", model + Overrides{"parallel.pipeline=4", "parallel.partition=" + partition});
    std::vector<int> positions;
    int64_t held = 0;
    for (const parallel::Stage& stage : plan.stages) {
      for (const model::Unit& unit : stage.shares[0]) positions.push_back(unit.position);
      held += plan.holdings[stage.places.begin].values;
    }
    std::vector<int> expected(62);
    std::iota(expected.begin(), expected.end(), -1);
    expected.push_back(60);  // The final norm and the head.
    EXPECT_EQ(positions, expected);
    EXPECT_EQ(held, plan_of("", model).parameter_count());
  }
}

TEST(Plan, EveryElementHasOneOwnerThatHoldsIt) {
  for (uint64_t seed = 0; seed < 100; ++seed) {
    const DrawnRun drawn = draw_run(seed, 16);
    const Plan plan = plan_of("", drawn.recipe + drawn.layout, drawn.ranks);
    std::vector<int64_t> owned(plan.parameters.size());
    for (const parallel::Block& block : plan.blocks) {
      owned[block.parameter] += block.box.size();
      const auto& part =
          plan.holdings[plan.place_of(block.owner)].parts.at(plan.parameters[block.parameter].shape.name);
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
  const Plan plan = plan_of("200m", {}, 8);
  std::vector<int64_t> owned(8);
  for (const parallel::Block& block : plan.blocks) {
    EXPECT_LE(block.box.size(), parallel::kBlockValues);
    owned[block.owner] += block.box.size();
  }
  const auto [least, most] = std::minmax_element(owned.begin(), owned.end());
  EXPECT_LE(*most - *least, parallel::kBlockValues);
}

TEST(Plan, EqualStagesRunTheClassicOneForwardOneBackward) {
  std::vector<parallel::Stage> stages;
  for (int64_t place = 0; place < 3; ++place) stages.push_back({.places = {place, place + 1}, .flops = 10});
  std::vector<std::string> orders(3);
  for (const parallel::Event& event : parallel::one_f_one_b(stages, {{0, 1}, {1, 2}}, 5)) {
    if (event.kind == parallel::Event::Kind::Pass) {
      orders[event.index] += event.direction == parallel::kForward ? 'F' : 'B';
    }
  }
  EXPECT_EQ(orders, (std::vector<std::string>{"FFFBFBFBBB", "FFBFBFBFBB", "FBFBFBFBFB"}));
}

TEST(Layout, ChoosesWhatIsLeftOut) {
  const auto chosen = [](const Overrides& overrides, int ranks) {
    const parallel::Layout layout = plan_of("", overrides, ranks).layout;
    return fmt::format("{} x {}", layout.replicas, as_list(layout.tensor));
  };
  EXPECT_EQ(chosen({}, 4), "4 x [1]");
  EXPECT_EQ(chosen({}, 6), "2 x [1, 1, 1]");
  EXPECT_EQ(chosen({"parallel.tensor=2"}, 4), "2 x [2]");
  EXPECT_EQ(chosen({"parallel.partition=[1.5]"}, 4), "2 x [1, 1]");
  EXPECT_EQ(chosen({"parallel.tensor=[2, 1]"}, 6), "2 x [2, 1]");
}

TEST(Layout, RefusesWithTheRule) {
  const auto refused = [](const Overrides& overrides, int ranks, const std::vector<std::string>& parts) {
    return refuses([&] { plan_of("", overrides, ranks); }, parts);
  };
  EXPECT_TRUE(refused({"parallel.pipeline=2"}, 3, {"2 ranks per replica", "has 3", "mpirun -n 4"}));
  EXPECT_TRUE(refused({"parallel.pipeline=1"}, 3, {"train.batch", "multiple of 3"}));
  EXPECT_TRUE(refused({"parallel.tensor=5"}, 5, {"model.heads is 4"}));
  EXPECT_TRUE(refused({"parallel.pipeline=11"}, 11, {"at most 10 stages"}));
  EXPECT_TRUE(refused({"parallel.pipeline=5", "parallel.partition=even"}, 5, {"at most 4 stages"}));
  EXPECT_TRUE(refused({"parallel.partition=[2, 2]"}, 3, {"must increase"}));
  EXPECT_TRUE(refused({"parallel.partition=[1.25]"}, 2, {"half layers"}));
  EXPECT_TRUE(refused({"parallel.pipeline=3", "parallel.partition=[2]"}, 3, {"2 cuts"}));
  EXPECT_TRUE(refused({"parallel.pipeline=3", "parallel.tensor=[1, 2]"}, 3, {"each of the 3 stages"}));
}

}  // namespace
}  // namespace cinch::test
