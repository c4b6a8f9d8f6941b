#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "io/hdf5.h"
#include "io/manifest.h"

// A checkpoint is a folder with one HDF5 shard per rank, and a manifest of the boxes in them.
namespace cinch::io {

inline constexpr const char* kManifestName = "manifest.json";
inline constexpr const char* kWeightsState = "weights";

class ShardWriter {
 public:
  ShardWriter(const fs::path& folder, int rank);

  void write(const std::string& state, const TensorShape& tensor, const Box& box, std::span<const float> values);
  // Returns once the shard is on the disk, with its part of the manifest.
  std::vector<Piece> finish();

 private:
  Hdf5File file_;
  std::vector<Piece> pieces_;
};

// Reads any box of any tensor, whatever layout wrote it. Damage is an InputError.
class CheckpointReader {
 public:
  explicit CheckpointReader(fs::path folder);

  const fs::path& folder() const { return folder_; }
  const Manifest& manifest() const { return manifest_; }
  // Fills packed `values`, reading and verifying only the pieces that the box touches.
  void read(const std::string& state, const std::string& tensor, const Box& box, std::span<float> values);

 private:
  void load(const Piece& piece);

  fs::path folder_;
  Manifest manifest_;
  std::map<std::pair<std::string, std::string>, std::vector<size_t>> pieces_;  // By state and tensor.
  std::optional<Hdf5File> shard_;  // One at a time: a checkpoint may have more than a process may open.
  std::vector<float> piece_values_;
};

}  // namespace cinch::io
