#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "io/file/files.h"

// What `transformers` reads from a model's folder besides the weights, kept byte for byte.
namespace cinch::io {

// The content of each file, by its path within the folder.
using HfFiles = std::map<std::string, std::string>;

// The tokenizer's files and chat templates that the folder has.
HfFiles read_tokenizer_files(const fs::path& folder);
// Its config.json and generation_config.json.
HfFiles read_config_files(const fs::path& folder);
// All of those.
HfFiles read_hf_files(const fs::path& folder);

// Into a folder that is created if need be.
void write_hf_files(const HfFiles& files, const fs::path& folder);

// Every eos_token_id of config.json and generation_config.json, once each.
std::vector<int32_t> end_ids(const HfFiles& files);
// The max_position_embeddings of config.json, or zero.
int64_t stated_context(const HfFiles& files);

}  // namespace cinch::io
