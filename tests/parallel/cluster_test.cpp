#include "parallel/plan/cluster.h"

#include <cmath>
#include <numeric>

#include "tests/support/runs.h"

namespace cinch::test {
namespace {

parallel::Plan on_gpus(const std::string& preset, const std::string& gpus, const Overrides& overrides = {}) {
  return plan_of(preset, Overrides{"device=cuda", "parallel.machine=" + gpus} + overrides,
                 train::ranks_with_gpus(gpus, std::nullopt));
}

TEST(Cluster, FourH100sWithTwelveA100sGiveNearlyTheSumOfBoth) {
  const auto steps_per_second = [](const char* gpus) { return 1 / on_gpus("2b", gpus).simulation.seconds; };
  const double share = steps_per_second("h100:4,a100:12") / (steps_per_second("h100:4") + steps_per_second("a100:12"));
  EXPECT_GE(share, 0.92);
  EXPECT_LE(share, 1.01);
}

TEST(Cluster, TheSlowestReplicaEndsAsSoonAsItCan) {
  const train::RunSettings run = settings_of("", {"train.batch=1"});
  for (uint64_t seed = 0; seed < 200; ++seed) {
    const Random random(seed, "shares");
    parallel::Workload work = run.workload();
    const parallel::Layout layout{.replicas = 6, .expert = static_cast<int>(1 + random.bits(0) % 2)};
    work.batch.sequences = static_cast<int64_t>(6 + 2 * (random.bits(1) % 20));
    const parallel::ReplicaClass slow{.replicas = 2, .slowness = 0.2 + 5 * random.uniform(2)};
    parallel::Cluster cluster{{{.replicas = 4}, slow}, {0, 0, 1, 1, 0, 0}};
    const std::vector<int> shares = share_batch(layout, work, cluster);
    EXPECT_EQ(std::accumulate(shares.begin(), shares.end(), 0), work.batch.sequences);
    for (int replica = 0; replica < 6 && layout.expert == 2; replica += 2)
      EXPECT_EQ(shares[replica], shares[replica + 1]);
    double best = INFINITY;
    for (int64_t each = 1; 2 * each + 4 <= work.batch.sequences; ++each) {
      const auto others = static_cast<double>(ceil_div(work.batch.sequences - 2 * each, 4));
      best = std::min(best, std::max(slow.slowness * static_cast<double>(each), others));
    }
    EXPECT_DOUBLE_EQ(cluster.paced_micro_batches(), best) << seed;
  }
}

TEST(Cluster, CutsFollowTheSpeeds) {
  const Overrides job{"parallel.pipeline=2", "parallel.schedule=1f1b", "parallel.vocab=false", "train.batch=32"};
  const parallel::Plan plan = on_gpus("2b-constant", "h100:1,a100:1", job);
  EXPECT_GT(plan.stages[0].flops, 2 * plan.stages[1].flops);
  EXPECT_NEAR(plan.simulation.pipeline_ranks[0].passes / plan.simulation.pipeline_ranks[1].passes, 1, 0.1);
}

TEST(Cluster, EachRankKeepsToItsOwnMemory) {
  const Overrides job{"parallel.pipeline=2", "parallel.schedule=1f1b", "train.batch=32", "train.micro_batch=4"};
  const parallel::Plan plan = on_gpus("2b", "rtx4090:1,a100:1", job);
  const std::vector<int64_t> bytes = parallel::rank_bytes(plan);
  EXPECT_LE(bytes[0], plan.machine.kinds[0].memory);
  EXPECT_GT(bytes[1], plan.machine.kinds[0].memory);
  EXPECT_EQ(plan.layout.recompute.back(), model::Recompute::None);
  EXPECT_NE(plan.layout.recompute.front(), model::Recompute::None);
}

TEST(Cluster, TensorDegreesMayFollowTheKinds) {
  const train::RunSettings run = settings_of("2b", {"device=cuda", "parallel.machine=h100:3,a100:12"}, 15);
  const std::vector<int64_t> degrees{1, 1, 1, 4, 4, 4};
  EXPECT_EQ(std::ranges::count(run.request.shapes, degrees, &parallel::Layout::tensor), 0);
  EXPECT_GT(std::ranges::count(run.request.shapes_for(run.workload().machine, run.model, run.batch), degrees,
                               &parallel::Layout::tensor),
            0);
}

TEST(Cluster, AJobIsDescribedByTheGpusThatItFinds) {
  const train::Site site{{"NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-40GB", "NVIDIA A100-PCIE-40GB", "NVIDIA L40S",
                          "NVIDIA GeForce RTX 4090", "NVIDIA A100-SXM4-80GB"}};
  const std::string list = "h100:1,a100-40gb:2,l40s:1,rtx4090:1,a100:1";
  EXPECT_EQ(train::MachineSettings{}.describe(true, site, 6).name, list);
  // A list for another number of ranks gives way.
  const train::MachineSettings stale{.name = "b200:4,h200:4"};
  EXPECT_EQ(stale.describe(true, site, 6).name, list);
  EXPECT_EQ(stale.describe(true, {}, 6).name, "b200");
}

}  // namespace
}  // namespace cinch::test
