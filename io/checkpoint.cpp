#include "io/checkpoint.h"

#include <algorithm>

#include "core/error.h"
#include "io/checksum.h"

namespace cinch::io {
namespace {

std::string checksum_of(std::span<const float> values) { return hexadecimal(checksum(std::as_bytes(values))); }

[[noreturn]] void refuse_checkpoint(const fs::path& folder, const std::string& cause) {
  throw InputError("cannot load the checkpoint {}: {}. Restore it, or move it out of its folder to use the one before",
                   folder.string(), cause);
}

}  // namespace

ShardWriter::ShardWriter(const fs::path& folder, int rank)
    : file_(folder / fmt::format("rank-{:05}.h5", rank), Hdf5File::Mode::Create) {}

void ShardWriter::write(const std::string& state, const TensorShape& tensor, const Box& box,
                        std::span<const float> values) {
  ensure(std::ssize(values) == box.size(), "a piece fills its box");
  Piece piece{state, tensor.name, box, file_.path().filename(), checksum_of(values)};
  std::vector<int64_t> dims{box.cols.size()};
  if (tensor.dims.size() == 2) dims.insert(dims.begin(), box.rows.size());
  file_.write(piece.dataset(), dims, values);
  pieces_.push_back(std::move(piece));
}

std::vector<Piece> ShardWriter::finish() {
  file_.finish();
  return std::move(pieces_);
}

CheckpointReader::CheckpointReader(fs::path folder) : folder_(std::move(folder)) {
  try {
    manifest_ = manifest_from_json(MappedFile(folder_ / kManifestName).bytes(), kManifestName);
  } catch (const Error& error) {
    refuse_checkpoint(folder_, error.what());
  }
  for (size_t i = 0; i < manifest_.pieces.size(); ++i) {
    pieces_[{manifest_.pieces[i].state, manifest_.pieces[i].tensor}].push_back(i);
  }
}

void CheckpointReader::load(const Piece& piece) {
  try {
    const fs::path path = folder_ / piece.file;
    if (!shard_ || shard_->path() != path) shard_.emplace(path, Hdf5File::Mode::Read);
    piece_values_.resize(piece.box.size());
    shard_->read(piece.dataset(), piece_values_);
  } catch (const Error& error) {
    refuse_checkpoint(folder_, error.what());
  }
  if (checksum_of(piece_values_) != piece.checksum) {
    refuse_checkpoint(folder_, fmt::format("{} in {} fails its checksum", piece.dataset(), piece.file));
  }
}

void CheckpointReader::read(const std::string& state, const std::string& tensor, const Box& box,
                            std::span<float> values) {
  ensure(std::ssize(values) == box.size(), "a box is read whole");
  int64_t covered = 0;
  for (const size_t index : pieces_[{state, tensor}]) {
    const Piece& piece = manifest_.pieces[index];
    const Box common = intersect(piece.box, box);
    if (common.empty()) continue;
    load(piece);
    const Box from = common.within(piece.box);
    const Box to = common.within(box);
    for (int64_t row = 0; row < common.rows.size(); ++row) {
      std::copy_n(&piece_values_[(from.rows.begin + row) * piece.box.cols.size() + from.cols.begin], common.cols.size(),
                  &values[(to.rows.begin + row) * box.cols.size() + to.cols.begin]);
    }
    covered += common.size();
  }
  if (covered != box.size()) refuse_checkpoint(folder_, fmt::format("it lacks {} of {}", state, tensor));
}

}  // namespace cinch::io
