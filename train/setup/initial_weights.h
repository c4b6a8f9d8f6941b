#pragma once

#include "io/checkpoint/checkpoint.h"
#include "io/checkpoint/safetensors.h"
#include "train/setup/settings.h"

// Stored weights as a start: whether they are this model's, and whether they are this run's.
namespace cinch::train {

// For a file of this model's weights: the settings that change what they compute, and that their shapes do not show.
io::Metadata weights_metadata(const model::ModelSettings& model);

// Refuses other tensors than the model's, and weights whose metadata says that they compute something else.
void check_weights_fit(const io::SafetensorsReader& file, const model::ModelSettings& model);

// Checks model.init_from, and records it with its checksum. With the checkpoint of a resume or a branch, it refuses a
// file of other weights than that began with, and records the checkpoint's start.
void settle_initial_weights(RunSettings& run, const io::CheckpointReader* checkpoint);

}  // namespace cinch::train
