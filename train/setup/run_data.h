#pragma once

#include <span>
#include <string>

#include "io/checkpoint/checkpoint.h"
#include "io/data/dataset.h"
#include "train/setup/settings.h"

// How data that is opened today relates to what a checkpoint's run read. Each function reads tokens.
namespace cinch::train {

// Has the settings read the run's own data by the rules that it began with: `is_unscreened` and `cuts_records`.
void keep_data_rules(io::DataSettings& settings, const io::Manifest& manifest);

// Sets the order to where the checkpoint's own run was. False if `data` holds other sources.
bool resume_order(io::Dataset& data, const io::Manifest& manifest);

// The same, but it refuses other tokens, masks or weights. `checksum` is that of `data`.
void resume_data(const RunSettings& run, io::Dataset& data, const std::string& checksum,
                 const io::CheckpointReader& checkpoint);

// For a command that scores a stored run on its own data. These refuse data that has changed since the checkpoint.
void check_same_training(const io::Dataset& data, const io::Manifest& manifest);
void check_same_held_out(std::span<const io::TokenStream> parts, const io::Manifest& manifest);

// The checkpoint's manifest for a run with these settings, which may name other held-out data.
io::Manifest manifest_for(const RunSettings& run, const io::CheckpointReader& checkpoint);

// What a branch's data carries on from.
struct Trunk {
  // It has no streams if the branch orders its data in another way, or if the checkpoint does not say and its data is
  // gone.
  io::DataRecord record;
  bool has_same_data = false;  // And the same order, so that the branch goes on to the trunk's next batches.
};
// `checksum` is that of `data`. Refuses to hold out what the trunk trained on.
Trunk trunk_of(const RunSettings& run, const io::Dataset& data, const std::string& checksum,
               const io::CheckpointReader& checkpoint);

}  // namespace cinch::train
