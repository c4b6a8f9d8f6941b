#include "tools/convert/weights.h"

#include "core/progress_bar.h"

namespace cinch::tools::convert {

int64_t count_values(const std::vector<TensorShape>& tensors) {
  int64_t count = 0;
  for (const TensorShape& tensor : tensors) count += tensor.whole().size();
  return count;
}

void write_weights(const io::fs::path& file, const std::vector<TensorShape>& tensors, io::Metadata metadata,
                   io::StoredAs type, std::FILE* log, const io::FillBox& fill) {
  const int64_t value_bytes = type == io::StoredAs::F32 ? 4 : 2;
  tools::ProgressBar progress(log, "wrote", value_bytes * count_values(tensors));
  const auto fill_and_count = [&](const TensorShape& tensor, const Box& box, std::span<float> values) {
    fill(tensor, box, values);
    progress.add(value_bytes * box.size());
  };
  io::write_safetensors(file, tensors, fill_and_count, type, std::move(metadata));
}

}  // namespace cinch::tools::convert
