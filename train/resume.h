#pragma once

#include <string>

#include "io/checkpoint.h"
#include "train/settings.h"

namespace cinch::train {

// The settings for carrying on from a checkpoint. Refuses, with the differences, any change that would make it another
// run. Keeps the saved layout if the rank count and every `parallel` key that is given agree with it.
RunSettings resumed_settings(const SettingsNode& given, int ranks, const io::CheckpointReader& checkpoint);

// Whether a key may differ when a run resumes.
bool may_change(const std::string& key, const model::ModelSettings& model);

// How a new run takes over another's checkpoint.
struct Branch {
  io::Position position;
  bool keeps_optimizer = true;
  std::vector<std::string> notes;  // For the log.
};

// Refuses another model. The data carries on where it was if its order is the same, and otherwise begins anew.
Branch branch_from(const RunSettings& run, const std::string& data_checksum, const io::CheckpointReader& checkpoint);

void check_same_data(const RunSettings& run, const std::string& data_checksum, const io::CheckpointReader& checkpoint);

}  // namespace cinch::train
