#include "parallel/plan/program.h"

#include <deque>

#include "tests/support/runs.h"

namespace cinch::test {
namespace {

using parallel::Action;
using parallel::Op;
using parallel::Plan;
using parallel::Program;
using parallel::RankPlan;
using Kind = distributed::Collective::Kind;

// The harshest transport: an exchange blocks its rank until all its other ends stand at it too, with the same size.
bool finishes_unbuffered(const Plan& plan, Program RankPlan::*which, int micro_batches) {
  std::vector<std::deque<Op>> queues(plan.layout.ranks());
  for (int rank = 0; rank < std::ssize(queues); ++rank) {
    const Program program = parallel::make_rank_plan(plan, rank).*which;
    for (const Action& action : program.actions) {
      const int64_t own =
          which == &RankPlan::train && !action.of_bucket ? plan.micro_batches_of(rank).size() : micro_batches;
      if (action.kind == Action::Kind::Post && action.micro < own) {
        queues[rank].push_back(program.ops[action.op]);
      }
    }
  }
  const auto stands_at = [&](int rank, const distributed::Collective& wanted, const Op& op) {
    if (queues[rank].empty()) return false;
    const std::vector<parallel::Operand>& operands = queues[rank].front().operands;
    const auto& [collective, parts] = *queues[rank].front().communication();
    return collective.kind == wanted.kind && collective.peer == wanted.peer && collective.group == wanted.group &&
           (parts || (operands[0].rows == op.operands[0].rows && operands[0].cols == op.operands[0].cols));
  };
  const auto advance = [&](int rank) {
    if (queues[rank].empty() || queues[rank].front().communication()->collective.kind == Kind::Receive) return false;
    const Op op = queues[rank].front();
    const bool sends = op.communication()->collective.kind == Kind::Send;
    const distributed::Group ends = sends ? distributed::Group{rank, op.communication()->collective.peer}
                                          : plan.groups.all().at(op.communication()->collective.group);
    const bool ready = sends ? stands_at(op.communication()->collective.peer, {Kind::Receive, rank}, op)
                             : std::all_of(ends.begin(), ends.end(),
                                           [&](int end) { return stands_at(end, op.communication()->collective, op); });
    if (!ready) return false;
    for (const int end : ends) queues[end].pop_front();
    return true;
  };
  for (bool moved = true; std::exchange(moved, false);) {
    for (int rank = 0; rank < std::ssize(queues); ++rank) moved |= advance(rank);
  }
  return std::all_of(queues.begin(), queues.end(), [](const auto& queue) { return queue.empty(); });
}

// The first and last action that names each buffer of each micro-batch.
std::map<std::pair<int, int>, Range> lives_of(const Program& program) {
  std::map<std::pair<int, int>, Range> lives;
  for (int64_t at = 0; at < std::ssize(program.actions); ++at) {
    for (const parallel::Operand& operand : program.ops[program.actions[at].op].operands) {
      if (operand.region != parallel::kArena) continue;
      lives.try_emplace({operand.buffer, program.actions[at].micro}, Range{at, at}).first->second.end = at + 1;
    }
  }
  return lives;
}

int64_t arena_of(const Overrides& overrides) {
  return parallel::make_rank_plan(plan_of("200m", Overrides{"train.micro_batch=1"} + overrides), 0).train.arena_size;
}

TEST(Program, EveryDrawnPlanFinishesWithNoBuffering) {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    const Plan plan = drawn_plan(seed, {seed % 3 == 0 ? "optimizer.kind=muon" : "optimizer.kind=adamw"});
    EXPECT_TRUE(finishes_unbuffered(plan, &RankPlan::update, 1)) << seed;
    EXPECT_TRUE(finishes_unbuffered(plan, &RankPlan::train, plan.micro_batches())) << seed;
    EXPECT_TRUE(finishes_unbuffered(plan, &RankPlan::evaluate, 1 + static_cast<int>(seed) % plan.micro_batches()))
        << seed;
    EXPECT_TRUE(finishes_unbuffered(plan, &RankPlan::weight_all_gather, 1)) << seed;
  }
}

TEST(Program, PlansThatTheSearchChoosesFinishWithNoBuffering) {
  for (const char* preset : {"200m", "2b"}) {
    const Plan plan =
        plan_of(preset, {"device=cuda", "parallel.pipeline=8", "train.batch=32", "train.micro_batch=1"}, 8);
    EXPECT_TRUE(finishes_unbuffered(plan, &RankPlan::train, plan.micro_batches())) << preset;
  }
}

TEST(Program, EachValueCrossesBetweenUnequalGroupsOnce) {
  const Plan plan = plan_of("", {"parallel.tensor=[3, 2]", "parallel.partition=[1.5]", "train.batch=1"});
  int64_t sent = 0;
  for (int rank = 0; rank < 3; ++rank) {
    const Program program = parallel::make_rank_plan(plan, rank).train;
    for (const Action& action : program.actions) {
      const Op& op = program.ops[action.op];
      if (action.kind == Action::Kind::Post && op.communication()->collective.kind == Kind::Send)
        sent += op.operands[0].rows * op.operands[0].cols;
    }
  }
  EXPECT_EQ(sent, 7 * 24);
}

TEST(Program, IsPrintedWithTheNamesOfItsOps) {
  const Plan plan = plan_of("", {"parallel.tensor=2", "train.batch=1"});
  const std::string text = parallel::program_text(parallel::make_rank_plan(plan, 0).evaluate);
  EXPECT_NE(text.find("run embed, micro-batch 0\npost all_reduce, micro-batch 0\nwait for all_reduce"),
            std::string::npos)
      << text;
  EXPECT_EQ(text.find(" ,"), std::string::npos) << text;
}

TEST(Program, LiveBuffersNeverOverlap) {
  for (uint64_t seed = 0; seed < 30; ++seed) {
    const Plan plan = drawn_plan(seed);
    const Program program = parallel::make_rank_plan(plan, static_cast<int>(seed) % plan.layout.ranks()).train;
    std::vector<Box> taken;  // Time by address.
    for (const auto& [key, life] : lives_of(program)) {
      const Box box{life, Range{0, program.buffer_sizes[key.first]}.shifted(
                              program.buffer_offsets[program.slot(key.first, key.second)])};
      ASSERT_LE(box.cols.end, program.arena_size);
      ASSERT_TRUE(std::all_of(taken.begin(), taken.end(), [&](const Box& other) {
        return intersect(box, other).empty();
      })) << seed;
      taken.push_back(box);
    }
  }
}

// For each collective of a kind, in the order of waiting: how many of the passes' ops run beside it.
std::vector<int> ops_beside(const Program& program, Kind kind) {
  std::map<std::pair<int, int>, int> posted_at;
  std::vector<int> counts;
  int ops = 0;
  for (const Action& action : program.actions) {
    const auto* communication = program.ops[action.op].communication();
    ops += communication == nullptr && !action.of_bucket ? 1 : 0;
    if (communication == nullptr || communication->collective.kind != kind) continue;
    if (action.kind == Action::Kind::Post) posted_at[{action.op, action.micro}] = ops;
    if (action.kind == Action::Kind::Wait) counts.push_back(ops - posted_at.at({action.op, action.micro}));
  }
  return counts;
}

TEST(Program, OnlyTheFirstBucketsHaveNothingToHideBehind) {
  const auto is_exposed = [](int ops) { return ops < 4; };  // A sublayer takes more.
  for (const char* device : {"device=cpu", "device=cuda"}) {
    const Overrides job{device, "train.batch=16", "train.micro_batch=1", "parallel.pipeline=1", "parallel.tensor=1"};
    const Plan plan = plan_of("2b", job + Overrides{"parallel.shard_weights=1"}, 8);
    const Program program = parallel::make_rank_plan(plan, 0).train;
    for (const Kind kind : {Kind::AllGather, Kind::ReduceScatter}) {
      const std::vector<int> beside = ops_beside(program, kind);
      EXPECT_EQ(beside.size(), plan.replica_at(0).buckets.size());
      EXPECT_LE(std::ranges::count_if(beside, is_exposed), 2) << device;
    }
    const Program sharded =
        parallel::make_rank_plan(plan_of("2b", job + Overrides{"parallel.shard_weights=8"}, 8), 0).train;
    for (const Kind kind : {Kind::AllGather, Kind::ReduceScatter})
      EXPECT_LE(std::ranges::count_if(ops_beside(sharded, kind), is_exposed), 3) << device;  // And the vectors.
  }
}

TEST(Program, FourShardsTakeLittleOverHalfTheMemoryOfFourReplicas) {
  const Overrides job{"data.sequence=64", "train.batch=4", "parallel.pipeline=1", "parallel.tensor=1"};
  const auto bytes = [&](const char* shards) {
    return parallel::rank_bytes(plan_of("500m", job + Overrides{shards}, 4))[0];
  };
  EXPECT_LE(bytes("parallel.shard_weights=4"), 0.58 * bytes("parallel.shard_weights=1"));
}

TEST(Program, MostAllToAllsRunBesideAnOp) {
  const Plan plan = plan_of("3b", {"device=cuda", "parallel.expert=4", "train.batch=4", "train.recompute=none"});
  const Program program = parallel::make_rank_plan(plan, 0).train;
  std::map<int, int> ops_since_post;
  int hidden = 0;
  int all_to_alls = 0;
  for (const Action& action : program.actions) {
    for (auto& [op, count] : ops_since_post) count += action.kind == Action::Kind::Run ? 1 : 0;
    const auto* communication = program.ops[action.op].communication();
    if (communication == nullptr || communication->collective.kind != distributed::Collective::Kind::AllToAll) continue;
    if (action.kind == Action::Kind::Post) ops_since_post[action.op] = 0;
    if (action.kind == Action::Kind::Wait) hidden += ops_since_post.extract(action.op).mapped() > 0 ? 1 : 0;
    all_to_alls += action.kind == Action::Kind::Wait ? 1 : 0;
  }
  // All but the first in each direction, and forward's last.
  EXPECT_EQ(all_to_alls, 40 * 10);
  EXPECT_EQ(hidden, 40 * 7);
}

TEST(Program, TheExpertsWorstCaseIsHeldOnce) {
  const auto arena = [](int layers, int expert) {
    const Plan plan =
        plan_of("3b-constant", {fmt::format("model.layers={}", layers), fmt::format("parallel.expert={}", expert),
                                fmt::format("train.batch={}", expert), "train.recompute=none"});
    return parallel::make_rank_plan(plan, 0).train.arena_size;
  };
  EXPECT_GT(arena(4, 8), arena(4, 1));
  EXPECT_LE(arena(24, 8) - arena(4, 8), arena(24, 1) - arena(4, 1));
}

TEST(Program, TheMemoryOfALongStepIsCountedExactly) {
  const Plan plan = plan_of("", {"parallel.tensor=2", "train.batch=40", "train.micro_batch=1", "optimizer.kind=sgd"});
  EXPECT_EQ(parallel::rank_bytes(plan)[1], parallel::make_rank_plan(plan, 1).bytes());
}

TEST(Program, RecomputationKeepsLess) {
  const Overrides deep{"model.widths=null", "model.layers=64", "model.vocab=16", "train.batch=1"};
  const auto kept_per_layer = [&](const char* recompute) {
    return static_cast<double>(arena_of(deep + Overrides{recompute})) / (64 * 4096 * 640 * device::kF32Bytes);
  };
  // In layer widths per token. Padding and one layer's backward pass add up to 0.6.
  for (const auto& [recompute, widths] :
       {std::pair("train.recompute=none", 14), {"train.recompute=cheap", 6}, {"train.recompute=full", 2}}) {
    EXPECT_NEAR(kept_per_layer(recompute), widths + 0.3, 0.3) << recompute;
  }
}

TEST(Program, MemoryGrowsWithNeitherScoresNorLogitsNorMicroBatches) {
  const int64_t arena = arena_of({"train.batch=1"});
  EXPECT_EQ(arena_of({"train.batch=32"}), arena);
  EXPECT_LE(arena_of({"train.batch=1", "data.sequence=16384"}), 4 * arena);
  // All logits would add 4,096 values per entry of the vocabulary.
  EXPECT_LE(arena_of({"train.batch=1", "model.vocab=200263"}) - arena, 257 * 100000 * device::kF32Bytes);
  const Overrides classic{"parallel.pipeline=4", "parallel.schedule=1f1b", "parallel.vocab=false"};
  EXPECT_LE(arena_of(classic + Overrides{"train.batch=128"}),
            arena_of(classic + Overrides{"train.batch=16"}) * 21 / 20);
}

}  // namespace
}  // namespace cinch::test
