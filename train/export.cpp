#include "train/export.h"

#include "core/error.h"
#include "core/text.h"
#include "io/checkpoint.h"
#include "io/run_directory.h"
#include "io/safetensors.h"

namespace cinch::train {

std::string export_weights(const std::filesystem::path& run, const std::filesystem::path& file) {
  if (file.extension() != ".safetensors" || io::is_folder(file)) {
    throw InputError("cannot export to {}; name a file that ends in .safetensors", file.string());
  }
  if (file.has_parent_path() && !io::is_folder(file.parent_path())) {
    throw InputError("cannot export to {}: there is no folder {}; create it first", file.string(),
                     file.parent_path().string());
  }
  const io::fs::path folder = io::find_checkpoint(run);
  std::string summary;
  io::with_way_out(folder, [&] {
    io::CheckpointReader checkpoint(folder);
    const io::Manifest& manifest = checkpoint.manifest();
    io::write_safetensors(file, manifest.tensors,
                          [&](const TensorShape& tensor, const Box& box, std::span<float> values) {
                            checkpoint.read(io::kWeightsState, tensor.name, box, values);
                          });
    summary = fmt::format("wrote {} of step {} to {}", counted(std::ssize(manifest.tensors), "tensor"),
                          manifest.position.step, file.string());
  });
  return summary;
}

}  // namespace cinch::train
