#include "parallel/plan/regression.h"

#include "tests/support/runs.h"

namespace cinch::test {
namespace {

TEST(Regression, WhatALayoutTeachesReachesOthersAsFarAsTheyAreLikeIt) {
  using parallel::Regression;
  const parallel::Workload work = settings_of("200m", {"device=cuda"}, 8).workload();
  Regression regression(work);
  const parallel::Layout seen{.tensor = {2, 2, 2, 2}, .in_flight = 4};
  parallel::Layout sibling = seen;
  sibling.schedule = parallel::Schedule::ZeroBubble;
  const parallel::Layout cousin{.tensor = {4, 4}, .in_flight = 2};
  const parallel::Layout replicas{.replicas = 8};
  const auto belief = [&](const parallel::Layout& layout, int64_t shape, Regression::Ratio ratio) {
    return Regression::sum(regression.shape_traits(layout, false), ratio) +
           Regression::sum(regression.order_traits(layout, false, shape), ratio);
  };
  const auto mean = [&](const parallel::Layout& layout, int64_t shape) {
    return belief(layout, shape, Regression::kTimetable).mean;
  };
  const double variance = belief(seen, 0, Regression::kTimetable).variance;
  for (int count = 0; count < 50; ++count) {
    Regression::observe(regression.shape_traits(seen, false), regression.order_traits(seen, false, 0),
                        Regression::kTimetable, 0.3);
  }
  EXPECT_NEAR(mean(seen, 0), 0.3, 0.02);
  EXPECT_LT(belief(seen, 0, Regression::kTimetable).variance, variance / 2);
  EXPECT_LT(mean(sibling, 0), mean(seen, 0));
  EXPECT_GT(mean(sibling, 0), 0);
  EXPECT_LT(mean(cousin, 1), mean(seen, 0));
  EXPECT_GT(mean(cousin, 1), 0);
  EXPECT_EQ(mean(replicas, 2), 0);
  EXPECT_EQ(belief(seen, 0, Regression::kSimulation).mean, 0);
}

}  // namespace
}  // namespace cinch::test
