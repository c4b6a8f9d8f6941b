#pragma once

#include <map>

#include "core/random.h"
#include "tools/analyze/criticality/estimate.h"
#include "tools/analyze/criticality/stack_runner.h"

namespace cinch::tools::criticality {

// Of a row that turns h into h' by adding R.
struct Measurement {
  Estimate input, variance, added;  // The mean squares of h, h' and R.
  Estimate overlap;                 // The mean of h R.
  Estimate parallel, perpendicular;
  Estimate product;   // Of `perpendicular`, up to here.
  Estimate gradient;  // The summed squares of a random gradient here, over those that it has after the last row.
  Estimate fluctuation, cosine;
  std::map<std::string, Estimate> outputs;  // The mean square of each matrix's, by group.
};

struct Trials {
  int64_t count = 0;
  uint64_t seed = 0;
  // Without it, every trial draws new weights, and all take batch 0. With it, each takes its own batch.
  Weights stored;
  std::function<Batch(int64_t index)> batch;
  std::function<void()> progress;  // Called once for each row of each trial.
};

std::vector<Measurement> measure(const Stack& stack, device::Backend& backend, const Trials& trials);

// The rest are the steps that tuning shares with it.

// Runs the row from the bench's stream.
struct Passed {
  Values input, output, added;
};
Passed pass(const Stack& stack, const Row& row, Bench& bench, const Bench::Visit& visit = {});

// Directly after the row's forward part.
double perpendicular_gain(const Row& row, Bench& bench, int64_t tokens, const Random& random);

}  // namespace cinch::tools::criticality
