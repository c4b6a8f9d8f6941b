#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

// What a checkpoint says of its run's data. docs/reference/checkpoints.md describes the stored form.
namespace cinch::io {

// Tells a source from others, wherever it lies and whatever is mixed with it.
struct SourceIdentity {
  std::string fingerprint;  // Of its size and both its ends, before any data.split.
  int64_t tokens = 0;       // Those that are trained on.

  auto fields() { return std::tie(fingerprint, tokens); }
  bool operator==(const SourceIdentity&) const = default;
};

// The order of a list whose sources were read end to end, as it stood when they were taken apart.
struct JoinedOrder {
  int64_t permutation = 0;
  int64_t sequences = 0;    // In one epoch of the list.
  int64_t read = 0;         // Over all epochs.
  int64_t first_token = 0;  // Of one source, in the list.
};

// How far training has come in one stream of sequences: a source of a mix, or a whole list without weights.
struct StreamProgress {
  static constexpr int64_t kUnmixed = -1;

  SourceIdentity identity;
  int64_t permutation = kUnmixed;  // Its index in the mix that first had it, which selects its shuffling.
  int64_t read = 0;                // Sequences, over all epochs.
  // If it was taken out of a list, it first gives its sequences that the list's epoch had not yet reached.
  std::optional<JoinedOrder> joined;
  std::vector<SourceIdentity> parts;  // If it is a list of several sources.
  int64_t packed = 0;                 // The sequences of an epoch, if they hold whole records.

  auto fields() { return std::tie(identity, permutation, read, joined, parts, packed); }
};

// By each file's fingerprint: how many of its first tokens are trained on.
using TrainedFiles = std::map<std::string, int64_t>;

struct DataRecord {
  std::string valid_checksum;  // Empty if it is not known.
  int64_t first_step = 0;      // The step that the run branched from.
  bool is_unscreened = false;  // As in DataSettings.
  // Also those of the runs that it branched from, so that a source that returns carries on.
  std::vector<StreamProgress> streams;
  TrainedFiles files;        // Likewise.
  bool cuts_records = true;  // As in DataSettings. Runs did so before there was a choice.

  auto fields() { return std::tie(valid_checksum, first_step, is_unscreened, streams, files, cuts_records); }
};

}  // namespace cinch::io
