#pragma once

#include <cmath>
#include <vector>

#include "tools/sweep/sweep.h"

// Successive halving: where the runs pause, and which configurations go on. Nothing of a decision is stored, as it
// follows from the runs' outcomes. Stage i of a run ends at its rung i, and the last stage at its last step.
namespace cinch::tools {

// A configuration at a rung, with the learning rate that is best there.
struct AtRung {
  int64_t step = 0;
  double rate = NAN;
  double loss = NAN;  // NaN if it was not measured, and infinite if every learning rate has diverged.
};

struct Survival {
  std::vector<AtRung> rungs;  // Those that all its runs have reached.
  size_t stage = 0;           // The last that it may train for now.
  bool is_stopped = false;    // At the end of that stage.
  // For each stage, how likely it is to be trained, if all that an open rung may stop are equally likely to go on.
  std::vector<double> chances;

  bool goes_to_the_end() const { return stage + 1 == chances.size(); }
};

// Gives the runs that have rungs their steps, or refuses runs that are too short.
void place_rungs(Sweep& sweep);

// One for each configuration. Without halving there is one stage, which all train.
std::vector<Survival> halve(const Sweep& sweep);

// For a run that is about to be tried again: its rung waits for it, as it does not for one that has failed.
void expect_again(SweepRun& run);

}  // namespace cinch::tools
