#pragma once

#include <cstdio>

#include "io/checkpoint/safetensors.h"

namespace cinch::tools::convert {

int64_t count_values(const std::vector<TensorShape>& tensors);

// Writes a safetensors file, with progress in `log`. `metadata` is train::weights_metadata.
void write_weights(const io::fs::path& file, const std::vector<TensorShape>& tensors, io::Metadata metadata,
                   io::StoredAs type, std::FILE* log, const io::FillBox& fill);

}  // namespace cinch::tools::convert
