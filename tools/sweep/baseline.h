#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "tools/sweep/sweep.h"

// Which configuration each is compared with, and what may be claimed of the difference.
namespace cinch::tools {

// Those that have all these values.
std::vector<const Configuration*> configurations_with(const Sweep& sweep, const AxisValues& values);

// For each configuration, the first with the values of `sweep.baseline` that differs from it on no other axis that both
// have, or null. A baseline is its own.
std::vector<const Configuration*> baselines_of(const Sweep& sweep);

inline constexpr int64_t kFewestSeeds = 3;

struct OverSeeds {
  int64_t seeds = 0;
  double loss = NAN;
  double standard_deviation = NAN;  // Of the sample, so from two seeds.
};

struct Comparison {
  double difference = NAN;
  // What the difference must exceed: half of Welch's 95% confidence interval, or either side's standard deviation if
  // that is more. NaN where nothing can be claimed.
  double margin = NAN;

  // better, worse, within the spread, or empty
  std::string verdict() const;
};

Comparison compare(const OverSeeds& own, const OverSeeds& other);

}  // namespace cinch::tools
