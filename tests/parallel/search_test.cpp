#include <set>

#include "core/text.h"
#include "tests/support/runs.h"

namespace cinch::test {
namespace {

using model::Recompute;
using parallel::Choice;
using parallel::Layout;
using parallel::Plan;

Choice on_h100s(const std::string& preset, int ranks, const Overrides& overrides = {}) {
  const train::RunSettings run = settings_of(preset, Overrides{"device=cuda"} + overrides, ranks);
  Choice choice = run.choose();
  parallel::complete_rivals(run.request, choice);
  return choice;
}

int64_t fullest(const Plan& plan) {
  const std::vector<int64_t> bytes = parallel::rank_bytes(plan);
  return *std::max_element(bytes.begin(), bytes.end());
}

TEST(Search, ThePresetsIdleUnderATwentiethWhereTheEqualSplitIdlesAboutAThirdOrMore) {
  for (const char* preset : {"200m", "500m", "1b", "2b", "3b"}) {
    for (const int ranks : {4, 8}) {
      const Overrides job{fmt::format("parallel.pipeline={}", ranks), "train.batch=128", "train.micro_batch=1"};
      const Overrides equal = job + Overrides{"parallel.partition=even", "parallel.schedule=1f1b"};
      EXPECT_LT(on_h100s(preset, ranks, job).plan.simulation.bubble, 0.05) << preset << " on " << ranks;
      // The waist's small experts cannot fill a GPU, which makes the 3B's layers less unequal than their FLOPs.
      const double least = std::string(preset) == "3b" && ranks == 4 ? 0.30 : 0.35;
      EXPECT_GE(on_h100s(preset, ranks, equal).plan.simulation.bubble, least) << preset << " on " << ranks;
    }
  }
}

TEST(Search, FindsTheSimpleLayoutsOfALargeModel) {
  const Overrides model{"model={vocab: 128256, width: 6144, layers: 60, heads: 48, kv_heads: 8, mlp_ratio: 3.5}",
                        "model.widths={bottleneck_layer: 45, quantum: 96}", "device=cuda"};
  const auto check = [&](int ranks, const Overrides& job, const std::string& fixed) {
    const parallel::Candidate free = settings_of("2b", model + job, ranks).choose().candidates.front();
    EXPECT_TRUE(free.fits);
    EXPECT_LE(free.seconds, 1.03 * plan_of("2b", model + job + Overrides{fixed}, ranks).simulation.seconds) << fixed;
  };
  check(8, {}, "parallel.tensor=8");
  check(64, {"parallel.machine=a100", "parallel.memory=37"}, "parallel.tensor=2");
}

TEST(Search, AShortStepMayHaveALimitInFlightAboveItsMicroBatches) {
  const Overrides job{"device=cuda", "parallel.pipeline=8", "parallel.schedule=v", "train.batch=8",
                      "train.micro_batch=1"};
  const Plan plan = plan_of("1b", job, 8);
  EXPECT_GT(plan.layout.in_flight, plan.micro_batches());
  EXPECT_LT(plan.simulation.seconds,
            0.97 * plan_of("1b", job + Overrides{"parallel.in_flight=8"}, 8).simulation.seconds);
}

TEST(Search, TokensAreSplitWhereTheSequencesAreFewOrLong) {
  EXPECT_EQ(on_h100s("2b", 8).plan.layout.context, 1);
  const Overrides one{"data.sequence=32768", "train.batch=1"};
  EXPECT_GT(on_h100s("2b", 32, one).plan.layout.context, 1);
  EXPECT_TRUE(on_h100s("2b", 8, one + Overrides{"parallel.tensor=8", "parallel.memory=20"}).plan.layout.sequence);
}

TEST(Search, TheEstimateOfSplitTokensIsNearTheSimulation) {
  for (const Overrides& split : {Overrides{"parallel.context=16", "parallel.tensor=1"},
                                 Overrides{"parallel.context=2", "parallel.tensor=8", "parallel.sequence=true"}}) {
    const Overrides job{"device=cuda", "data.sequence=65536", "train.batch=8", "parallel.shard_weights=1"};
    const Plan plan = plan_of("2b", job + split, 16);
    EXPECT_NEAR(plan.timetable.seconds / plan.simulation.seconds, 1, 0.03) << split[0];
  }
}

TEST(Search, EveryContextParallelRanksMemoryIsCounted) {
  const Plan plan = plan_of("",
                            {"data.sequence=1029", "train.batch=26", "train.micro_batch=1", "parallel.context=4",
                             "parallel.pipeline=1", "parallel.tensor=1", "parallel.shard_weights=1"},
                            8);
  const std::vector<int64_t> bytes = parallel::rank_bytes(plan);
  for (int rank = 0; rank < 8; ++rank) EXPECT_EQ(bytes[rank], make_rank_plan(plan, rank).bytes()) << rank;
  EXPECT_GT(bytes[0], bytes[3]);
}

TEST(Search, WhatIsFixedStaysFixed) {
  const Choice choice =
      on_h100s("500m", 12,
               {"parallel.pipeline=4", "parallel.schedule=interleaved", "parallel.chunks=3", "parallel.vocab=true",
                "parallel.in_flight=5", "train.micro_batch=2", "train.recompute=cheap", "train.batch=24"});
  ASSERT_EQ(std::ranges::count_if(choice.candidates, &parallel::Candidate::is_data_parallel), 1);
  for (const parallel::Candidate& candidate : choice.candidates) {
    if (candidate.is_data_parallel()) continue;
    const Layout& layout = candidate.layout;
    EXPECT_EQ(std::tuple(layout.pipeline(), layout.schedule, layout.chunks, layout.vocab, layout.in_flight,
                         layout.micro_batch),
              std::tuple(4, parallel::Schedule::Interleaved, 3, model::Spread::Both, 5, 2));
    EXPECT_EQ(layout.recompute, std::vector(12, Recompute::Cheap));
  }
}

TEST(Search, DegreesDifferWhereTheRanksDoNotDivide) {
  const Layout layout = on_h100s("2b", 6, {"parallel.pipeline=4", "train.batch=32"}).plan.layout;
  EXPECT_EQ(std::multiset(layout.tensor.begin(), layout.tensor.end()), (std::multiset<int64_t>{1, 1, 2, 2}));
}

TEST(Search, TensorGroupsKeepWithinANodeWhereAPipelineCanBeFilled) {
  for (const int per_node : {1, 2, 3, 4}) {
    const Layout layout =
        on_h100s("200m", 12, {"train.batch=10", fmt::format("parallel.ranks_per_node={}", per_node)}).plan.layout;
    for (int pipeline_rank = 0; pipeline_rank < layout.pipeline(); ++pipeline_rank) {
      const Range ranks = layout.ranks_of(pipeline_rank);
      EXPECT_EQ(ranks.begin / per_node, (ranks.end - 1) / per_node) << per_node;
    }
  }
}

TEST(Simulation, AGroupOfReplicasWithinANodeIsAsFastBesideOtherNodes) {
  const auto passes = [](int ranks) {
    const Overrides job{"device=cuda",
                        "parallel.pipeline=1",
                        "parallel.tensor=1",
                        "parallel.expert=8",
                        "parallel.shard_weights=1",
                        "train.micro_batch=1",
                        fmt::format("train.batch={}", 8 * ranks)};
    return plan_of("3b", job, ranks).simulation.pipeline_ranks[0].passes;
  };
  EXPECT_NEAR(passes(16) / passes(8), 1, 0.02);
}

TEST(Search, PlainDataParallelismWinsWhereItFitsAndIsShownWhereItDoesNot) {
  EXPECT_TRUE(on_h100s("2b", 32).candidates.front().is_data_parallel());
  const Choice tight = on_h100s("2b", 8, {"parallel.memory=12", "train.batch=64"});
  EXPECT_TRUE(tight.candidates.front().fits);
  EXPECT_TRUE(tight.candidates.back().is_data_parallel() && !tight.candidates.back().fits);
}

TEST(Search, WeightsAreShardedWhereThatWins) {
  const Overrides replicas{"parallel.pipeline=1", "parallel.tensor=1", "train.batch=64"};
  EXPECT_EQ(on_h100s("2b", 8, replicas).plan.layout.shard_weights, 1);
  const Overrides tight = replicas + Overrides{"parallel.memory=20"};
  const Plan sharded = on_h100s("2b", 8, tight).plan;
  EXPECT_EQ(sharded.layout.shard_weights, 8);
  EXPECT_LE(fullest(sharded), int64_t{20} << 30);
  EXPECT_LT(sharded.simulation.seconds,
            on_h100s("2b", 8, tight + Overrides{"parallel.shard_weights=1"}).plan.simulation.seconds);
}

TEST(Search, ABatchThatTheRanksDoNotDivideRunsAsPlainReplicas) {
  const Plan plan = on_h100s("2b", 56, {"train.batch=1024", "parallel.pipeline=1", "parallel.tensor=1"}).plan;
  EXPECT_EQ(plan.layout.replicas, 56);
  int64_t next = 0;
  for (int rank = 0; rank < 56; ++rank)
    EXPECT_EQ(plan.micro_batches_of(rank).begin, std::exchange(next, plan.micro_batches_of(rank).end));
  EXPECT_EQ(next * plan.layout.micro_batch, 1024);
}

TEST(Simulation, CountsEveryActionOfOneRank) {
  const Plan plan = on_h100s("200m", 1, {"train.batch=3", "train.micro_batch=1"}).plan;
  const parallel::Simulation::PipelineRank& own = plan.simulation.pipeline_ranks[0];
  EXPECT_NEAR(own.passes / (3 * plan.stages[0].total_seconds()), 1, 0.03);
  EXPECT_NEAR(plan.simulation.seconds, own.passes + own.update, 1e-9);
  // AdamW in bf16 moves 34 bytes for a parameter, and clearing its gradient 4 more.
  const double bytes = 38.0 * static_cast<double>(plan.parameter_count());
  EXPECT_NEAR(own.update / (bytes * plan.speed.seconds[parallel::kUpdate].bytes), 1, 0.15);
}

TEST(Simulation, ASlowLinkShowsOnlyAsFarAsThePassesCannotHideIt) {
  Plan plan =
      on_h100s("500m", 2, {"parallel.pipeline=1", "parallel.tensor=1", "train.micro_batch=1", "train.batch=2"}).plan;
  const parallel::Simulation fast = plan.simulation;
  const auto slowed_to = [&](double share_of_passes) {
    const double rate = fast.pipeline_ranks[0].bucket_bytes / (share_of_passes * fast.pipeline_ranks[0].passes);
    plan.machine.inside = {0, rate, rate, rate};
    return parallel::simulate(plan).seconds / fast.seconds;
  };
  EXPECT_LT(slowed_to(0.4), 1.15);
  EXPECT_GT(slowed_to(4), 3.5);
}

TEST(Search, LessMemoryIsKeptToExactlyAndCostsTime) {
  double seconds = 0;
  for (const int64_t gibibytes : {40, 16, 11, 8}) {
    const Plan plan =
        on_h100s("1b", 4, {"parallel.pipeline=4", "train.batch=32", fmt::format("parallel.memory={}", gibibytes)}).plan;
    EXPECT_LE(fullest(plan), gibibytes << 30);
    EXPECT_GE(plan.simulation.seconds, 0.98 * std::exchange(seconds, plan.simulation.seconds));
  }
}

TEST(Search, OnlyTheStagesThatAreShortOfMemoryRecompute) {
  const Overrides classic{"parallel.pipeline=4", "parallel.schedule=1f1b", "parallel.vocab=false",
                          "train.batch=16",      "train.micro_batch=1",    "parallel.memory=13"};
  const std::vector<Recompute> levels = on_h100s("2b-constant", 4, classic).plan.layout.recompute;
  EXPECT_NE(levels.front(), Recompute::None);
  EXPECT_EQ(levels.back(), Recompute::None);
}

TEST(Search, TheEstimateOfMemoryIsNearTheExactCount) {
  for (const std::string schedule : parallel::kScheduleNames) {
    const Plan plan =
        on_h100s("500m", 4, {"parallel.pipeline=4", "train.batch=16", "parallel.schedule=" + schedule}).plan;
    EXPECT_NEAR(plan.timetable.peak_bytes() / static_cast<double>(fullest(plan)), 1, 0.1) << schedule;
  }
}

TEST(Search, ExpertsAreSpreadWhereMemoryIsShortAndTheBalanceMayFixTheMicroBatch) {
  const Choice choice = on_h100s("3b", 64);
  EXPECT_TRUE(choice.candidates.front().fits);
  EXPECT_GT(choice.plan.layout.micro_batch, 1);
  EXPECT_EQ(on_h100s("3b", 8, {"model.moe.balance=micro_batch"}).plan.layout.micro_batch, 1);
  const Overrides replicas{"parallel.pipeline=1", "parallel.tensor=1", "parallel.shard_weights=1"};
  const Plan tight = on_h100s("3b", 8, replicas + Overrides{"parallel.memory=20"}).plan;
  EXPECT_GT(tight.layout.expert, 1);
  EXPECT_LE(fullest(tight), int64_t{20} << 30);
}

TEST(Search, CutsFollowTheActiveExpertsUntilAllOfThemFillAStage) {
  const Overrides job{"parallel.pipeline=4", "parallel.schedule=1f1b", "parallel.vocab=false", "train.batch=16",
                      "train.recompute=full"};
  const Plan free = on_h100s("3b", 4, job).plan;
  const double limit = 0.9 * static_cast<double>(fullest(free));
  const Plan tight = on_h100s("3b", 4, job + Overrides{fmt::format("parallel.memory={}", limit / (1 << 30))}).plan;
  EXPECT_NE(tight.layout.cuts, free.layout.cuts);
  EXPECT_LE(fullest(tight), limit);
}

TEST(Costs, FollowPaddingGpusAndLinks) {
  const auto seconds = [](const Overrides& overrides, int ranks = 1) {
    const Overrides one{"device=cuda", "model.widths=null", "train.batch=8", "train.micro_batch=1",
                        "parallel.pipeline=1"};
    return plan_of("200m", one + overrides, ranks).simulation.seconds;
  };
  // Heads of 66 are padded, and so cost more than heads of 64 by far more than their 6% of weights.
  const Overrides layers{"model.vocab=256", "model.mlp_ratio=0.25", "data.sequence=8192"};
  EXPECT_GT(seconds(layers + Overrides{"model.width=1056"}), 1.3 * seconds(layers + Overrides{"model.width=1024"}));
  EXPECT_GT(seconds({"parallel.machine=a100"}), 1.5 * seconds({"parallel.machine=h100"}));
  EXPECT_GT(seconds({"parallel.machine=h100"}), 1.5 * seconds({"parallel.machine=b200"}));
  EXPECT_GT(seconds({"parallel.tensor=2", "parallel.ranks_per_node=1"}, 2), 1.3 * seconds({"parallel.tensor=2"}, 2));
}

}  // namespace
}  // namespace cinch::test
