#include "io/virtual_file.h"

#include <fmt/core.h>

#include "io/hdf5.h"

namespace cinch::io {

void write_virtual_file(const fs::path& folder, const Manifest& manifest) {
  Hdf5File file(folder / kVirtualFileName, Hdf5File::Mode::Create);
  file.write_attribute("format", kCheckpointFormat);
  file.write_attribute("step", manifest.position.step);
  std::map<std::string_view, const TensorShape*> tensors;
  for (const TensorShape& tensor : manifest.tensors) tensors[tensor.name] = &tensor;
  for (const auto& [key, pieces] : index_pieces(manifest)) {
    const auto& [state, name] = key;
    std::vector<Hdf5File::Source> sources;
    // HDF5 looks for a bare name beside the file, so the folder may be moved.
    for (const Piece* piece : pieces) sources.push_back({piece->file, piece->dataset(), piece->box});
    file.write_virtual(fmt::format("/{}/{}", state, name), tensors.at(name)->dims, sources);
  }
  file.finish();
}

}  // namespace cinch::io
