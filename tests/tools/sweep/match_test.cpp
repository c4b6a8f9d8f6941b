#include <gtest/gtest.h>

#include "tools/sweep/results.h"

namespace cinch::test {
namespace {

// The variable-width paper's table, rounded. From its exact figures, it reports 77.8% and 85.1%.
TEST(SweepMatch, GivesThePapersSharesAndAllOfAFamilysOwn) {
  const tools::Family twins{
      .points = {{"", 0.18, 640, 3.452}, {"", 1.11, 960, 3.138}, {"", 4.52, 1280, 2.926}, {"", 16.92, 1600, 2.751}}};
  const tools::Family bowties{
      .points = {{"", 0.17, 576, 3.430}, {"", 1.07, 855, 3.099}, {"", 4.41, 1145, 2.890}, {"", 16.49, 1426, 2.726}}};
  const tools::Family::Match found = tools::match(bowties, twins).value();
  EXPECT_NEAR(found.flops_ratio, 0.780, 5e-4);
  EXPECT_NEAR(found.mean_width_ratio, 0.851, 5e-4);
  EXPECT_EQ(tools::match(twins, twins).value().flops_ratio, 1);
}

}  // namespace
}  // namespace cinch::test
