#include "parallel/plan/mfu.h"

#include <gtest/gtest.h>

#include <vector>

namespace cinch::parallel {
namespace {

double mfu_on(const std::vector<std::string>& gpus) { return mfu(1e14, gpus).value_or(-1); }

TEST(Mfu, IsOverTheSumOfKnownPeaks) {
  EXPECT_DOUBLE_EQ(mfu_on({"NVIDIA H100 80GB HBM3", "h100", "NVIDIA A100-SXM4-40GB"}), 100.0 / (989 + 989 + 312));
  EXPECT_DOUBLE_EQ(mfu_on({"NVIDIA H100 PCIe"}), 100.0 / 756);
  for (const char* unknown : {"cpu", "NVIDIA RTX A1000", "NVIDIA A100-SXM4-40GB MIG 1g.5gb"})
    EXPECT_EQ(mfu_on({"h100", unknown}), -1) << unknown;
}

}  // namespace
}  // namespace cinch::parallel
