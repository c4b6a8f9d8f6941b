#include <cmath>

#include "core/text.h"
#include "tests/parallel/on_ranks.h"
#include "train/setup/memory.h"

namespace cinch::test {
namespace {

std::vector<double> owned_state(const Rig& rig) {
  std::vector<double> values;
  for (const train::Trainer::State& state : rig.trainer.owned_states()) {
    const Matrix matrix = rig.download(state.values);
    values.insert(values.end(), matrix.values.begin(), matrix.values.end());
  }
  return values;
}

TEST(Layouts, ClippingUsesTheNormOverAllStages) {
  on_ranks(2, {"parallel.pipeline=2", "parallel.schedule=v", "optimizer={kind: sgd, lr: 1, clip: 1}"},
           [](Rig& rig, const Scratch& /*scratch*/) {
             const parallel::Block& block = rig.blocks().front();
             const Box element{{0, 1}, {0, 1}};
             const float own_norm = rig.world.rank() == 0 ? 3 : 4;
             rig.fill(rig.executor().gradient(block).view(element), own_norm);
             rig.fill(rig.executor().weights(block).view(element), 0);
             EXPECT_EQ(rig.trainer.update().grad_norm, 5);
             EXPECT_NEAR(rig.download(rig.executor().weights(block).view(element)).at(0, 0), -0.2 * own_norm, 1e-6);
           });
}

TEST(Layouts, ReplicatedWeightsCountOnceAtEveryTensorDegree) {
  for (const int degree : {2, 3, 4}) {
    expect_matches_one_rank(degree, {"model.expand=project", "model.kv_heads=2"},
                            {fmt::format("parallel.tensor={}", degree)});
  }
}

TEST(Layouts, ReplicasAndStagesStartFromTheSameSeed) {
  expect_matches_one_rank(2, {}, {"parallel.pipeline=1", "parallel.tensor=1"});
  expect_matches_one_rank(2, {}, {"parallel.pipeline=2"});
}

TEST(Layouts, TiedEmbeddingsUnderPipelineAndShardedOptimizer) {
  for (const char* schedule : {"parallel.schedule=1f1b", "parallel.schedule=v"}) {
    for (const char* vocab : {"parallel.vocab=false", "parallel.vocab=true"}) {
      expect_matches_one_rank(4, {"model.tie_embeddings=true"},
                              {"parallel.pipeline=2", "parallel.tensor=1", schedule, vocab});
    }
  }
}

TEST(Layouts, TiedAndReplicatedCopiesStayBitIdentical) {
  for (const auto& [ranks, degree] : {std::pair(4, 1), std::pair(8, 2)}) {
    const Overrides layout{"model.tie_embeddings=true", "parallel.pipeline=2",
                           fmt::format("parallel.tensor={}", degree)};
    const auto test = [](Rig& rig, const Scratch& /*scratch*/) {
      for (int step = 0; step < 10; ++step) {
        rig.step();
        expect_copies_identical(rig);
      }
    };
    on_ranks(ranks, layout, test, false);
  }
}

TEST(Layouts, OneInfiniteGradientMakesAllRanksSkip) {
  on_ranks(4, {"parallel.pipeline=2", "parallel.tensor=1"}, [](Rig& rig, const Scratch& /*scratch*/) {
    for (int step = 1; step <= 4; ++step) rig.step();
    const std::vector<double> before = owned_state(rig);
    rig.trainer.compute_gradients();
    if (rig.world.rank() == 3) {
      rig.fill(rig.executor().gradient(rig.blocks().back()).view({{0, 1}, {0, 1}}), INFINITY);
    }
    EXPECT_TRUE(rig.trainer.update().skipped);
    EXPECT_EQ(owned_state(rig), before);
    EXPECT_EQ(rig.trainer.position(), (io::RunPosition{5, 4, 1, 40, 280}));
    EXPECT_FALSE(rig.step().skipped);
    EXPECT_EQ(rig.trainer.position().skipped_in_a_row, 0);
  });
}

TEST(Layouts, EveryScheduleTakesAnyNumberOfMicroBatches) {
  for (const std::string schedule : parallel::kScheduleNames) {
    for (int count = 1; count <= 9; ++count) {
      if (is_emulated() && count != 3) continue;
      expect_matches_one_rank(4, {fmt::format("train.batch={}", count)},
                              {"parallel.pipeline=4", "train.micro_batch=1", "parallel.schedule=" + schedule,
                               fmt::format("parallel.vocab={}", count % 3 == 0)});
    }
  }
}

TEST(Layouts, WhatTheSearchChoosesMatchesOneRank) {
  for (int ranks = 2; ranks <= (is_emulated() ? 3 : kRanks); ++ranks) expect_matches_one_rank(ranks, {}, {});
}

TEST(Layouts, ARankAllocatesWhatThePlanSays) {
  for (uint64_t seed = 100; seed < 112; ++seed) {
    const DrawnRun drawn = draw_run(seed, kRanks);
    if (!drawn.refusal.empty()) continue;

    on_ranks(drawn.ranks, drawn.recipe + drawn.layout, [](Rig& rig, const Scratch& /*scratch*/) {
      EXPECT_EQ(rig.tensor_bytes(), parallel::rank_bytes(rig.plan)[rig.world.rank()]);
    });
  }
}

TEST(Layouts, EmbeddingAndHeadAloneAndFewerTokensThanRanks) {
  expect_matches_one_rank(3, {}, {"parallel.partition=[0, 4]"});
  expect_matches_one_rank(7, {"data.sequence=2"}, {"parallel.tensor=[4, 3]"});
}

// Large enough that MPI cannot send eagerly, and that buffers are padded.
TEST(Layouts, LargeMessages) {
  const Overrides recipe{"model.width=128",
                         "model.widths=[256, 64, 64, 256]",
                         "model.scaling.init_std=0.05",
                         "model.vocab=500",
                         "data.sequence=40",
                         "train.batch=6"};
  expect_matches_one_rank(6, recipe, {"parallel.tensor=[2, 1]"}, false);
}

TEST(Layouts, DrawnLayoutsMatchOneRank) {
  for (uint64_t seed = 0; seed < (is_emulated() ? 16 : 60); ++seed) {
    const DrawnRun drawn = draw_run(seed, kRanks);
    if (drawn.refusal.empty()) {
      expect_matches_one_rank(drawn.ranks, drawn.recipe, drawn.layout, seed % 3 != 0);
    } else {
      EXPECT_TRUE(refuses([&] { plan_of("", drawn.recipe + drawn.layout, drawn.ranks); }, {drawn.refusal}));
    }
  }
}

TEST(Layouts, ShardedWeightsComposeWithEveryOtherDegree) {
  const Overrides tied{"model.tie_embeddings=true", "model.kv_heads=1"};
  expect_matches_one_rank(8, tied, {"parallel.tensor=2", "parallel.pipeline=1", "parallel.shard_weights=2"});
  expect_matches_one_rank(6, tied, {"parallel.tensor=[2, 1]", "parallel.shard_weights=2", "parallel.vocab=false"});
  if (is_emulated()) return;
  const Overrides sparse{"model.mlp_ratio=null", "model.moe={experts: 5, top_k: 2, inner: 9}", "train.batch=12",
                         "train.micro_batch=1"};
  for (const auto& [ranks, expert, shards] : {std::tuple(8, 2, 4), {8, 4, 2}, {6, 2, 3}, {6, 3, 6}}) {
    expect_matches_one_rank(ranks, sparse,
                            {"parallel.tensor=1", "parallel.pipeline=1", fmt::format("parallel.expert={}", expert),
                             fmt::format("parallel.shard_weights={}", shards)});
  }
}

TEST(Layouts, ReplicasTakeUnequalNumbersOfMicroBatches) {
  for (const char* shards : {"parallel.shard_weights=1", "parallel.shard_weights=3"}) {
    expect_matches_one_rank(6, {"train.batch=7"}, {"parallel.pipeline=2", "parallel.tensor=1", shards});
  }
}

// Shards of several chunks, and more of those than are received at a time.
TEST(Layouts, CollectivesOfAnySizeGiveEachMemberItsRows) {
  using Kind = distributed::Collective::Kind;
  on_ranks(
      3, {},
      [](Rig& rig, const Scratch& /*scratch*/) {
        const auto communicator = rig.device.connect(rig.world, {{0, 1, 2}}, {{Kind::AllReduce, -1, 0}});
        device::Stream& stream = rig.device.backend->stream();
        const int rank = rig.world.rank();
        for (const int64_t rows : {2, 3000, is_emulated() ? 3002 : 14'000'002}) {
          const device::Memory memory = rig.device.backend->allocate(rows * device::kF32Bytes, "a test");
          const auto tensor = device::Tensor::packed(memory.get(), rows, 1);
          std::vector<float> values(rows);
          const auto count_right = [&](const std::vector<Kind>& kinds) {
            for (int64_t i = 0; i < rows; ++i) values[i] = static_cast<float>(i % 1001 * (rank + 1));
            stream.upload(tensor, values.data());
            for (const Kind kind : kinds) communicator->wait(communicator->post({kind, -1, 0}, tensor, std::nullopt));
            stream.download(values.data(), tensor);
            int64_t right = 0;
            for (int64_t i = 0; i < rows; ++i) right += values[i] == static_cast<float>(i % 1001 * 6) ? 1 : 0;
            return right;
          };
          EXPECT_EQ(count_right({Kind::ReduceScatter, Kind::AllGather}), rows);
          EXPECT_EQ(count_right({Kind::AllReduce}), rows);
        }
      },
      false);
}

TEST(Layouts, APlanIsMadeAgainWithinWhatNcclLeaves) {
  if (!is_emulated()) GTEST_SKIP();
  on_ranks(2, {}, [](Rig& rig, const Scratch& /*scratch*/) {
    const auto fitted_bytes = [&] {
      const Overrides job{"train.batch=16",      "train.micro_batch=8", "train.recompute=null",
                          "parallel.pipeline=1", "parallel.tensor=1",   "parallel.shard_weights=1"};
      train::RunSettings run = settings_of("", job + from_command_line(), 2);
      return std::ranges::max(train::fit_plan(run, rig.device, rig.world).rank_bytes);
    };
    const int64_t roomy = fitted_bytes();
    // Two communicators of 1.5 GiB, and 0.5 for the other libraries.
    const int64_t total = rig.device.backend->peak_bytes() + (int64_t{7} << 29) + roomy - 1;
    setenv("CINCH_EMULATED_OWN_GPU", "1", 1);
    setenv("CINCH_EMULATED_CHANNELS", "128", 1);
    setenv("CINCH_EMULATED_MEMORY", std::to_string(total).c_str(), 1);
    EXPECT_LT(fitted_bytes(), roomy);
    for (const char* name : {"CINCH_EMULATED_OWN_GPU", "CINCH_EMULATED_CHANNELS", "CINCH_EMULATED_MEMORY"})
      unsetenv(name);
  });
}

TEST(Layouts, AStepThatOneRankAbandonsChangesNothingAnywhere) {
  const Overrides layout{"optimizer.kind=muon", "parallel.pipeline=2", "parallel.tensor=1", "parallel.shard_weights=2"};
  on_ranks(4, layout, [](Rig& rig, const Scratch& /*scratch*/) {
    rig.step();
    const std::vector<double> before = owned_state(rig);
    distributed::Heartbeat heartbeat;
    int ops = 0;
    rig.trainer.watch(heartbeat, [&] { return rig.world.rank() == 3 && ++ops > 40; });
    rig.trainer.compute_gradients();
    parallel::Votes votes{.wants_to_stop = static_cast<float>(rig.world.rank() % 2)};
    EXPECT_FALSE(rig.trainer.update(votes).has_value());
    EXPECT_EQ(votes.wants_to_stop, 2);
    EXPECT_EQ(owned_state(rig), before);
    EXPECT_EQ(rig.trainer.position().step, 1);
  });
}

TEST(Layouts, AnErrorOnOneRankReachesAll) {
  on_ranks(3, {}, [](Rig& rig, const Scratch& /*scratch*/) {
    const auto fail_on_last = [&] {
      if (rig.world.rank() == 2) throw InputError("no such file");
    };
    EXPECT_TRUE(refuses([&] { distributed::together(rig.world, fail_on_last); }, {"on rank 2: no such file"}));
  });
}

}  // namespace
}  // namespace cinch::test
