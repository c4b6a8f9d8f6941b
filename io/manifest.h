#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "core/parameter.h"
#include "io/data_record.h"

// What a checkpoint holds and where. docs/runs.md describes the stored form.
namespace cinch::io {

inline constexpr int kCheckpointFormat = 1;

// A later release's checkpoint, which is no damaged one.
class NewerFormatError : public InputError {
 public:
  using InputError::InputError;
};

// A box of one state of one logical tensor, stored as one HDF5 dataset.
struct Piece {
  std::string state;  // "weights", or a state of the optimizer.
  std::string tensor;
  Box box;
  std::string file;
  std::string checksum;

  std::string dataset() const;
  int64_t bytes() const { return box.size() * static_cast<int64_t>(sizeof(float)); }
};

// How far a run has come.
struct Position {
  int64_t step = 0;
  int64_t updates = 0;           // The steps that were not skipped.
  int64_t skipped_in_a_row = 0;  // Up to and including `step`.
  int64_t sequences = 0;         // Read so far, over all epochs.
  int64_t tokens = 0;

  bool operator==(const Position&) const = default;
};

struct Manifest {
  Position position;
  int64_t ranks = 1;
  std::string settings;  // Resolved, as YAML.
  std::string plan;      // As JSON.
  std::string data_checksum;
  std::vector<TensorShape> tensors;
  std::vector<Piece> pieces;
  std::optional<DataRecord> data;  // The first release wrote none.
};

// A manifest's pieces by state and tensor. It points into the manifest.
using PieceIndex = std::map<std::pair<std::string, std::string>, std::vector<const Piece*>>;
PieceIndex index_pieces(const Manifest& manifest);

int64_t stored_bytes(const Manifest& manifest);

std::string to_json(const Manifest& manifest);
// Throws an InputError that names `source` if the text is damaged, and a NewerFormatError for another format.
Manifest manifest_from_json(std::string_view text, const std::string& source);

// For passing pieces between ranks.
std::string to_json(const std::vector<Piece>& pieces);
std::vector<Piece> pieces_from_json(std::string_view text);

}  // namespace cinch::io
