// What the planner assumes of NCCL.
#include "parallel/plan/allowance.h"
#include "parallel/plan/choice.h"
#include "tests/support/runs.h"

namespace cinch::test {
namespace {

// For how long the second of two stages waits after its first forward pass, when a transfer takes `transfer` seconds.
double wait_between_forward_passes(int tensor, double transfer) {
  parallel::Plan plan =
      plan_of("200m",
              {"device=cuda", "train.batch=4", "train.micro_batch=1", "parallel.pipeline=2", "parallel.schedule=gpipe",
               "parallel.vocab=false", "parallel.partition=[1]", fmt::format("parallel.tensor={}", tensor)},
              2 * tensor);
  plan.machine.inside.latency = 0;
  plan.machine.inside.transfer = plan.route_bytes[0] / tensor / transfer;
  std::vector<parallel::Event> passes = parallel::simulate(plan).passes;
  std::erase_if(passes, [](const parallel::Event& pass) { return pass.index != 1 || pass.part != parallel::kForward; });
  return passes[1].start - passes[0].end;
}

TEST(NcclModel, AReceiveArrivesDuringAPassUnlessThatHasCollectives) {
  constexpr double kTransfer = 2e-3;  // Less than a pass, and well over what follows its last collective.
  EXPECT_LT(wait_between_forward_passes(1, kTransfer), 0.1 * kTransfer);
  EXPECT_GT(wait_between_forward_passes(2, kTransfer), 0.5 * kTransfer);
}

TEST(NcclModel, AnAllToAllAmongEightTakes32ChannelsOf12MiBToEachPeer) {
  const auto buffers = [](const std::string& expert) {
    return parallel::nccl_allowance(
        plan_of("3b",
                {"device=cuda", "train.batch=8", "train.micro_batch=1", "parallel.pipeline=1", "parallel.tensor=1",
                 "parallel.shard_weights=1", expert},
                8));
  };
  EXPECT_EQ(buffers("parallel.expert=8") - buffers("parallel.expert=1"), int64_t{7} * 32 * 12 << 20);
}

// The scores take 12.5 GiB, which rules out keeping all activations.
TEST(NcclModel, APlanLeavesRoomForTheAllowance) {
  const Overrides job{"device=cuda", "train.batch=1", "data.sequence=20480"};
  const parallel::Plan usual = plan_of("2b", job);
  const parallel::Plan deterministic = plan_of("2b", job + Overrides{"train.deterministic=true"});
  const int64_t room = deterministic.machine.free_memory - parallel::allowance(deterministic);
  EXPECT_GT(parallel::rank_bytes(usual)[0], room);
  EXPECT_LE(parallel::rank_bytes(deterministic)[0], room);
}

}  // namespace
}  // namespace cinch::test
