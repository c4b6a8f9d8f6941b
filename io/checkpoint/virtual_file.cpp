#include "io/checkpoint/virtual_file.h"

#include <fmt/core.h>

#include "io/checkpoint/hdf5.h"

namespace cinch::io {
namespace {

constexpr int64_t kPiecesEvenInAHurry = 2048;

bool write_tensors(Hdf5File& file, const Manifest& manifest, const std::function<bool()>& is_hurried) {
  std::map<std::string_view, const TensorShape*> tensors;
  for (const TensorShape& tensor : manifest.tensors) tensors[tensor.name] = &tensor;
  for (const auto& [key, pieces] : index_pieces(manifest)) {
    if (is_hurried()) return false;
    const auto& [state, name] = key;
    std::vector<Hdf5File::Source> sources;
    // HDF5 looks for a bare name beside the file, so the folder may be moved.
    for (const StoredBox* piece : pieces) {
      sources.push_back(
          {piece->file, piece->dataset(), piece->box, piece->is_packed() ? kPackValues : 0, piece->offset});
    }
    file.write_virtual(fmt::format("/{}/{}", state, name), tensors.at(name)->dims, sources);
  }
  return true;
}

}  // namespace

bool write_virtual_file(const fs::path& folder, const Manifest& manifest, const std::function<bool()>& is_hurried) {
  const auto gives_up = [&] { return std::ssize(manifest.pieces) > kPiecesEvenInAHurry && is_hurried(); };
  if (gives_up()) return false;
  Hdf5File file(folder / kVirtualFileName, Hdf5File::Mode::Create);
  file.write_attribute("format", format_of(manifest));
  file.write_attribute("step", manifest.position.step);
  const bool is_whole = write_tensors(file, manifest, gives_up);
  file.finish();
  if (!is_whole) fs::remove(file.path());
  return is_whole;
}

}  // namespace cinch::io
