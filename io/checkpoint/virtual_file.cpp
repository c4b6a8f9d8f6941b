#include "io/checkpoint/virtual_file.h"

#include <fmt/core.h>

#include <algorithm>

#include "io/checkpoint/hdf5.h"

namespace cinch::io {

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

}  // namespace cinch::io
