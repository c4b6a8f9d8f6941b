#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "io/checkpoint/hdf5.h"
#include "io/checkpoint/manifest.h"
#include "io/checkpoint/pin.h"

// A checkpoint is a folder with one HDF5 shard per rank, and a manifest of the boxes in them.
namespace cinch::io {

inline constexpr const char* kManifestName = "manifest.json";
inline constexpr const char* kVirtualFileName = "model.h5";
inline constexpr const char* kWeightsState = "weights";

// HDF5 takes as long to make a dataset as to write tens of kilobytes, so a shard of many pieces packs the small ones.
class ShardWriter {
 public:
  static constexpr int64_t kUnpackedPieces = 2048;
  // Of any piece after those.
  static bool is_packed(int64_t values) { return values <= kPackValues / 4; }

  ShardWriter(const fs::path& folder, int rank);

  void write(const std::string& state, const TensorShape& tensor, const Box& box, std::span<const float> values);
  // Returns once the shard is on the disk, with its part of the manifest.
  std::vector<StoredBox> finish();

 private:
  void write_pack();

  Hdf5File file_;
  std::string name_;
  std::vector<StoredBox> pieces_;
  std::vector<float> pack_;
  int64_t packs_written_ = 0;
};

// Adds a file in which other programs see each tensor whole, as /STATE/TENSOR, and returns once it is on the disk. It
// only refers to the shards beside it. cinch never reads it: HDF5 verifies nothing there, and fills in what is missing.
// Tens of thousands of pieces take seconds, so for over 2,048 it gives up once `is_hurried` holds: it then leaves no
// file, and returns false.
bool write_virtual_file(
    const fs::path& folder, const Manifest& manifest, const std::function<bool()>& is_hurried = [] { return false; });

// Damage is an Error that names the file and the cause.
class ShardReader {
 public:
  explicit ShardReader(const fs::path& path);

  // Both verify the piece. The second grows `buffer` if need be, and fills its start.
  void read(const StoredBox& piece, std::span<float> values);
  void read_into(const StoredBox& piece, std::vector<float>& buffer);

 private:
  int64_t bytes_;
  Hdf5File file_;
  std::vector<float> pack_;  // The last that was read.
  int64_t pack_number_ = -1;
};

// Reads these pieces of a checkpoint, a shard at a time, and compares their checksums. It calls `damaged` with the
// cause for each shard or piece that fails, and `done` after every piece.
void verify_pieces(const fs::path& checkpoint, std::span<const StoredBox> pieces,
                   const std::function<void(const std::string&)>& damaged,
                   const std::function<void(const StoredBox&)>& done);

// Damage is an InputError that gives the cause alone.
Manifest read_manifest(const fs::path& folder);

// Reads any box of any tensor, whatever layout wrote it. Damage is an InputError that names the checkpoint and the
// cause.
class CheckpointReader {
 public:
  explicit CheckpointReader(fs::path checkpoint);
  // With the manifest of another process's reader, which keeps the checkpoint from being pruned.
  CheckpointReader(fs::path checkpoint, Manifest manifest);

  const fs::path& folder() const { return folder_; }
  const Manifest& manifest() const { return manifest_; }
  // Fills packed `values`, reading and verifying only the pieces that the box touches. If a tensor's boxes come in the
  // order of their first rows, a piece that several of them share is read once.
  void read(const std::string& state, const std::string& tensor, const Box& box, std::span<float> values);

 private:
  // Of one state of one tensor.
  struct TensorPieces {
    std::vector<const StoredBox*> sorted;
    int64_t most_rows = 0;
  };
  // The visit to its tensor, and the end of its rows, so that those which the boxes have passed come first.
  using CacheKey = std::tuple<int64_t, int64_t, const StoredBox*>;

  void index();
  std::vector<const StoredBox*> touched_by(const std::string& state, const std::string& tensor, const Box& box);
  ShardReader& shard_of(const StoredBox& piece);
  const float* cached(const StoredBox& piece, const Box& wanted);
  void copy(const StoredBox& piece, const Box& box, std::span<float> values);

  fs::path folder_;
  std::optional<Pin> pin_;
  Manifest manifest_;
  std::map<PieceIndex::key_type, TensorPieces> pieces_;
  std::map<std::string, ShardReader> shards_;  // Those that are open.
  const TensorPieces* visited_ = nullptr;
  int64_t visit_ = 0;
  std::map<CacheKey, std::vector<float>> cache_;  // Pieces that later boxes may need.
  size_t cached_values_ = 0;
};

// The run that a checkpoint lies in, unless it was taken out of it.
std::optional<fs::path> run_of(const fs::path& checkpoint);

// For a command that was given a damaged checkpoint: a sentence that names the one before it, if there is one.
std::string way_out_of_damage(const fs::path& checkpoint);

// Runs `action`, which reads the checkpoint, and adds that sentence to an InputError.
void with_way_out(const fs::path& checkpoint, const std::function<void()>& action);

}  // namespace cinch::io
