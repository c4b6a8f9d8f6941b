#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "core/error.h"
#include "core/parameter.h"
#include "io/data/data_record.h"

// What a checkpoint holds and where. docs/reference/checkpoints.md describes the stored form.
namespace cinch::io {

// A checkpoint with no packed piece is written in format 1.
inline constexpr int kCheckpointFormat = 2;
// The size of a dataset that holds small pieces end to end, and zeros after them.
inline constexpr int64_t kPackValues = 1 << 16;

// A later release's checkpoint, which is no damaged one.
class NewerFormatError : public InputError {
 public:
  using InputError::InputError;
};

std::string pack_name(int64_t pack);

// A box of one state of one logical tensor, stored as one HDF5 dataset, or row by row within a pack.
struct StoredBox {
  std::string state;  // "weights", or a state of the optimizer.
  std::string tensor;
  Box box;
  std::string file;
  std::string checksum;
  int64_t pack = -1;
  int64_t offset = 0;  // In values.

  auto fields() { return std::tie(state, tensor, box, file, checksum, pack, offset); }
  bool is_packed() const { return pack >= 0; }
  std::string name() const;
  std::string dataset() const { return is_packed() ? pack_name(pack) : name(); }
  int64_t bytes() const { return box.size() * static_cast<int64_t>(sizeof(float)); }
};

// How far a run has come.
struct RunPosition {
  int64_t step = 0;
  int64_t updates = 0;           // The steps that were not skipped.
  int64_t skipped_in_a_row = 0;  // Up to and including `step`.
  int64_t sequences = 0;         // Read so far, over all epochs.
  int64_t tokens = 0;

  bool operator==(const RunPosition&) const = default;
};

struct Manifest {
  RunPosition position;
  int64_t ranks = 1;
  std::string settings;  // Resolved, as YAML.
  std::string plan;      // As JSON.
  std::string data_checksum;
  std::vector<TensorShape> tensors;
  std::vector<StoredBox> pieces;
  std::optional<DataRecord> data;  // The first release wrote none.

  auto fields() { return std::tie(position, ranks, settings, plan, data_checksum, tensors, pieces, data); }
};

// A manifest's pieces by state and tensor, in the order of their boxes. It points into the manifest.
using PieceIndex = std::map<std::pair<std::string_view, std::string_view>, std::vector<const StoredBox*>>;
PieceIndex index_pieces(const Manifest& manifest);
// A box that two of the pieces hold, which are in that order.
std::optional<Box> find_overlap(std::span<const StoredBox* const> pieces);

int64_t stored_bytes(const Manifest& manifest);
int format_of(const Manifest& manifest);

std::string to_json(const Manifest& manifest);
// Throws an InputError that names `source` if the text is damaged, and a NewerFormatError for another format.
Manifest manifest_from_json(std::string_view text, const std::string& source);

}  // namespace cinch::io
