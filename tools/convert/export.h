#pragma once

#include <cstdint>
#include <string>

#include "io/checkpoint/safetensors.h"

namespace cinch::tools::convert {

struct ExportRequest {
  std::string run;        // Whatever a StoredModel opens.
  std::string output;     // A new folder for `transformers`, or a .safetensors file for the weights as they are.
  std::string tokenizer;  // Empty for the model's own.
  int64_t context = 0;    // Zero for the model's own.
  int64_t shard_bytes = 5'000'000'000;  // Of the weights in one file of a folder.
  io::StoredAs dtype = io::StoredAs::F32;
};

// Works in bounded memory.
void export_command(const ExportRequest& request);

}  // namespace cinch::tools::convert
