#include "io/checkpoint/checkpoint.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/error.h"
#include "core/text.h"
#include "io/file/checksum.h"
#include "io/file/transient_error.h"
#include "io/run/run_directory.h"

namespace cinch::io {
namespace {

// A checkpoint may have more shards than a process may open.
constexpr size_t kMostOpenShards = 128;
// Eight of the largest pieces, as a matrix that eight GPUs split by columns has side by side.
constexpr size_t kMostCachedValues = size_t{1} << 27;

std::string checksum_of(std::span<const float> values) { return hexadecimal(checksum(std::as_bytes(values))); }

template <typename Refusal = InputError>
[[noreturn]] void refuse_checkpoint(const fs::path& folder, const std::string& cause) {
  throw Refusal("cannot load the checkpoint {}: {}", folder.string(), cause);
}

// The cause, if `read` fails for any but a transient one.
std::optional<std::string> damage_in(const std::function<void()>& read) {
  try {
    read();
    return std::nullopt;
  } catch (const TransientIoError&) {
    throw;
  } catch (const Error& error) {
    return error.what();
  }
}

// It fails for anything but a regular file, such as a pipe, which HDF5 would wait on.
int64_t size_of(const fs::path& file) {
  std::error_code error;
  const auto bytes = static_cast<int64_t>(fs::file_size(file, error));
  if (error) fail_to_read("read", file, error.value());
  return bytes;
}

}  // namespace

ShardWriter::ShardWriter(const fs::path& folder, int rank)
    : file_(folder / fmt::format("rank-{:05}.h5", rank), Hdf5File::Mode::Create), name_(file_.path().filename()) {}

void ShardWriter::write(const std::string& state, const TensorShape& tensor, const Box& box,
                        std::span<const float> values) {
  ensure(std::ssize(values) == box.size(), "a piece fills its box");
  const bool packs = std::ssize(pieces_) >= kUnpackedPieces && is_packed(box.size());
  StoredBox& piece = pieces_.emplace_back(StoredBox{state, tensor.name, box, name_, checksum_of(values)});
  if (packs) {
    if (std::ssize(pack_) + box.size() > kPackValues) write_pack();
    piece.pack = packs_written_;
    piece.offset = std::ssize(pack_);
    pack_.insert(pack_.end(), values.begin(), values.end());
    return;
  }
  std::vector<int64_t> dims{box.cols.size()};
  if (tensor.dims.size() == 2) dims.insert(dims.begin(), box.rows.size());
  file_.write(piece.dataset(), dims, values);
}

void ShardWriter::write_pack() {
  pack_.resize(kPackValues);
  file_.write(pack_name(packs_written_++), {kPackValues}, pack_);
  pack_.clear();
}

std::vector<StoredBox> ShardWriter::finish() {
  if (!pack_.empty()) write_pack();
  file_.finish();
  return std::move(pieces_);
}

bool write_virtual_file(const fs::path& folder, const Manifest& manifest, const std::function<bool()>& is_hurried) {
  constexpr int64_t kPiecesEvenInAHurry = 2048;
  const auto gives_up = [&] { return std::ssize(manifest.pieces) > kPiecesEvenInAHurry && is_hurried(); };
  if (gives_up()) return false;
  Hdf5File file(folder / kVirtualFileName, Hdf5File::Mode::Create);
  file.write_attribute("format", format_of(manifest));
  file.write_attribute("step", manifest.position.step);
  std::map<std::string_view, const TensorShape*> tensors;
  for (const TensorShape& tensor : manifest.tensors) tensors[tensor.name] = &tensor;
  const bool is_whole = std::ranges::all_of(index_pieces(manifest), [&](const auto& entry) {
    if (gives_up()) return false;
    const auto& [state, name] = entry.first;
    file.write_virtual(fmt::format("/{}/{}", state, name), tensors.at(name)->dims, entry.second);
    return true;
  });
  file.finish();
  if (!is_whole) fs::remove(file.path());
  return is_whole;
}

ShardReader::ShardReader(const fs::path& path) : bytes_(size_of(path)), file_(path, Hdf5File::Mode::Read) {}

void ShardReader::read(const StoredBox& piece, std::span<float> values) {
  FileProgress::report();
  if (piece.is_packed()) {
    if (pack_number_ != piece.pack) {
      pack_number_ = -1;  // In case it fails half way.
      pack_.resize(kPackValues);
      file_.read(piece.dataset(), pack_);
      pack_number_ = piece.pack;
    }
    std::copy_n(pack_.begin() + piece.offset, values.size(), values.begin());
  } else {
    file_.read(piece.dataset(), values);
  }
  if (checksum_of(values) != piece.checksum) throw RunError("{} in {} fails its checksum", piece.name(), piece.file);
}

void ShardReader::read_into(const StoredBox& piece, std::vector<float>& buffer) {
  if (piece.bytes() > bytes_) throw RunError("{} is too short to hold {}", piece.file, piece.name());
  if (std::ssize(buffer) < piece.box.size()) {
    buffer = std::vector<float>();  // First, so that the two never take memory together.
    buffer.resize(piece.box.size());
  }
  read(piece, std::span(buffer).first(piece.box.size()));
}

void verify_pieces(const fs::path& checkpoint, std::span<const StoredBox> pieces,
                   const std::function<void(const std::string&)>& damaged,
                   const std::function<void(const StoredBox&)>& done) {
  std::map<std::string, std::vector<const StoredBox*>> by_file;
  for (const StoredBox& piece : pieces) by_file[piece.file].push_back(&piece);
  std::vector<float> buffer;
  for (const auto& [file, own] : by_file) {
    const fs::path path = checkpoint / file;
    std::optional<ShardReader> shard;
    if (const auto cause = damage_in([&] { shard.emplace(path); })) {
      damaged(fmt::format("{} (it held {})", *cause, counted(std::ssize(own), "piece")));
    }
    for (const StoredBox* piece : own) {
      if (const auto cause = shard ? damage_in([&] { shard->read_into(*piece, buffer); }) : std::nullopt) {
        damaged(*cause);
      }
      done(*piece);
    }
  }
}

Manifest read_manifest(const fs::path& folder) {
  return manifest_from_json(MappedFile(folder / kManifestName).bytes(), kManifestName);
}

CheckpointReader::CheckpointReader(fs::path checkpoint) : folder_(std::move(checkpoint)), pin_(folder_) {
  try {
    manifest_ = read_manifest(folder());
  } catch (const TransientIoError&) {
    throw;
  } catch (const NewerFormatError& error) {
    refuse_checkpoint<NewerFormatError>(folder(), error.what());
  } catch (const Error& error) {
    refuse_checkpoint(folder(), error.what());
  }
  index();
}

CheckpointReader::CheckpointReader(fs::path checkpoint, Manifest manifest)
    : folder_(std::move(checkpoint)), manifest_(std::move(manifest)) {
  index();
}

void CheckpointReader::index() {
  for (auto& [key, sorted] : index_pieces(manifest_)) {
    TensorPieces& pieces = pieces_[key] = {std::move(sorted)};
    for (const StoredBox* piece : pieces.sorted) pieces.most_rows = std::max(pieces.most_rows, piece->box.rows.size());
  }
}

std::vector<const StoredBox*> CheckpointReader::touched_by(const std::string& state, const std::string& tensor,
                                                           const Box& box) {
  const auto found = pieces_.find({state, tensor});
  if (found == pieces_.end()) return {};
  if (std::exchange(visited_, &found->second) != &found->second) ++visit_;
  const auto first_from = [&](int64_t row) {
    return std::ranges::lower_bound(visited_->sorted, row, {},
                                    [](const StoredBox* one) { return one->box.rows.begin; });
  };
  std::vector<const StoredBox*> touched;
  std::copy_if(first_from(box.rows.begin - visited_->most_rows + 1), first_from(box.rows.end),
               std::back_inserter(touched),
               [&](const StoredBox* piece) { return !intersect(piece->box, box).empty(); });
  return touched;
}

ShardReader& CheckpointReader::shard_of(const StoredBox& piece) {
  if (shards_.size() == kMostOpenShards && !shards_.contains(piece.file)) shards_.clear();
  return shards_.try_emplace(piece.file, folder() / piece.file).first->second;
}

const float* CheckpointReader::cached(const StoredBox& piece, const Box& wanted) {
  const CacheKey key{visit_, piece.box.rows.end, &piece};
  if (const auto found = cache_.find(key); found != cache_.end()) return found->second.data();
  const auto take = [&](auto entry) {
    cached_values_ -= entry->second.size();
    return std::move(cache_.extract(entry).mapped());
  };
  // A piece that the boxes have passed hands on its memory, which is faster to fill than new pages.
  const bool has_passed = !cache_.empty() && cache_.begin()->first < CacheKey{visit_, wanted.rows.begin + 1, nullptr};
  std::vector<float> buffer = has_passed ? take(cache_.begin()) : std::vector<float>();
  const size_t size = std::max<size_t>(buffer.size(), piece.box.size());
  while (cached_values_ + size > kMostCachedValues && !cache_.empty()) take(std::prev(cache_.end()));
  shard_of(piece).read_into(piece, buffer);
  cached_values_ += buffer.size();
  return (cache_[key] = std::move(buffer)).data();
}

void CheckpointReader::copy(const StoredBox& piece, const Box& box, std::span<float> values) {
  const Box common = intersect(piece.box, box);
  const Box from = common.within(piece.box);
  const Box to = common.within(box);
  if (common == piece.box && (common.cols == box.cols || common.rows.size() == 1)) {
    return shard_of(piece).read(piece, values.subspan(to.rows.begin * box.cols.size() + to.cols.begin, common.size()));
  }
  const float* source = cached(piece, box);
  for (int64_t row = 0; row < common.rows.size(); ++row) {
    std::copy_n(&source[(from.rows.begin + row) * piece.box.cols.size() + from.cols.begin], common.cols.size(),
                &values[(to.rows.begin + row) * box.cols.size() + to.cols.begin]);
  }
}

void CheckpointReader::read(const std::string& state, const std::string& tensor, const Box& box,
                            std::span<float> values) {
  ensure(std::ssize(values) == box.size(), "a box is read whole");
  const std::vector<const StoredBox*> touched = touched_by(state, tensor, box);
  if (find_overlap(touched)) refuse_checkpoint(folder(), fmt::format("it repeats {} of {}", state, tensor));
  int64_t covered = 0;
  const std::optional<std::string> damage = damage_in([&] {
    for (const StoredBox* piece : touched) {
      copy(*piece, box, values);
      covered += intersect(piece->box, box).size();
    }
  });
  if (damage) refuse_checkpoint(folder(), *damage);
  if (covered != box.size()) refuse_checkpoint(folder(), fmt::format("it lacks {} of {}", state, tensor));
}

std::optional<fs::path> run_of(const fs::path& checkpoint) {
  std::error_code unknown;
  // As the user spelt it, if that shows the run.
  for (const fs::path& path : {(checkpoint / "").parent_path(), fs::canonical(checkpoint, unknown)}) {
    if (path.parent_path().filename() != "checkpoints") continue;
    const fs::path run = path.parent_path().parent_path();
    return run.empty() ? "." : run;
  }
  return std::nullopt;
}

std::string way_out_of_damage(const fs::path& checkpoint) {
  const std::optional<fs::path> run = run_of(checkpoint);
  const std::vector<fs::path> all = run ? list_checkpoints(*run) : std::vector<fs::path>();
  // By the step in its name, which one that was set aside has too.
  std::error_code unknown;
  const std::string name = fs::canonical(checkpoint, unknown).filename();
  const size_t step = name.find("step-");
  const auto own = std::ranges::find_if(all, [&](const fs::path& other) {
    return step == std::string::npos || name.substr(step).starts_with(other.filename().string()) ||
           other.filename() > name.substr(step);
  });
  if (own == all.begin()) return "Restore it from a copy; there is no checkpoint before it";
  return fmt::format("Restore it, or name the one before it, {}", std::prev(own)->string());
}

void with_way_out(const fs::path& checkpoint, const std::function<void()>& action) {
  try {
    action();
  } catch (const InputError& error) {
    throw InputError("{}. {}", error.what(), way_out_of_damage(checkpoint));
  }
}

}  // namespace cinch::io
