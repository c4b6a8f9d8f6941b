#pragma once

#include <map>

#include "core/progress_bar.h"
#include "core/random.h"
#include "tools/analyze/criticality/stack_runner.h"
#include "tools/analyze/statistics.h"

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
  parallel::ReadWeights stored;
  std::function<parallel::TokenBatch(int64_t index)> batch;
};

std::vector<Measurement> measure(const Stack& stack, device::Backend& backend, const Trials& trials);

// The rest are the steps that tuning shares with it.

// It counts each row of each trial.
ProgressBar progress_of(const char* verb, const Stack& stack, const Trials& trials);

// Runs the row from the runner's stream.
struct RowValues {
  Values input, output, added;
};
RowValues run_row(const Stack& stack, const Row& row, StackRunner& runner, const StackRunner::Visit& visit = {});

// Directly after the row's forward part.
double perpendicular_gain(const Row& row, StackRunner& runner, int64_t tokens, const Random& random);

}  // namespace cinch::tools::criticality
