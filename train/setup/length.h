#pragma once

#include <cstdint>

#include "core/settings.h"
#include "io/checkpoint/manifest.h"

// How many steps a run takes, and how many sequences each.
namespace cinch::train {

// The batch rises in equal stages, each by `from` sequences, and is whole after `steps`.
struct BatchRamp {
  int64_t batch = 1;
  int64_t from = 1;  // It divides `batch`.
  int64_t steps = 0;

  static BatchRamp read(Settings& settings, int64_t batch);

  // Of the step that follows `finished` others, and of those together.
  int64_t sequences_after(int64_t finished) const;
  int64_t sequences_in(int64_t finished) const;
};

// What stands in for train.steps. At most one of the first two is not zero.
struct Length {
  int64_t tokens = 0;
  double epochs = 0;
  bool is_open = false;  // The run's steps are a guess, until settle_length() has the run's position and data.

  const char* key() const { return tokens > 0 ? "train.tokens" : epochs > 0 ? "train.epochs" : "train.steps"; }
};

// Of train.steps, tokens and epochs, leaves those that were given last. A run records its steps beside either.
SettingsNode with_one_length(SettingsNode tree);

struct RunSettings;

// Sets the run's length and steps, given its batch and ramp.
void read_length(Settings& settings, bool is_required, RunSettings& run);

// For optimizer.schedule.start = branch.
void start_schedule_at(int64_t step, RunSettings& run);

// Sets the steps of a run that goes on from `position`, and lays out its schedule. `epoch_sequences` is zero where
// there is no data, and train.epochs must then be as it was stored.
void settle_length(const io::RunPosition& position, int64_t epoch_sequences, RunSettings& run);

}  // namespace cinch::train
