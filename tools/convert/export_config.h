#pragma once

#include <string>

#include "inference/stored_model.h"
#include "io/checkpoint/safetensors.h"
#include "io/file/json.h"
#include "tools/convert/families.h"

// A model as `transformers` describes it.
namespace cinch::tools::convert {

// Padding a vocabulary to a round size leaves at most so many ids without a token.
inline constexpr int64_t kMostUnusedIds = 1024;

struct ExportedConfig {
  const Family* family;
  io::Json json;  // Its config.json, but for the tokens and the weights' type.
};

// As the family that the model was imported from if it still is one, or else the first that it is, or else as cinch's
// own. `asked_context` is zero for the model's.
ExportedConfig config_of(const inference::StoredModel& stored, int64_t own_context, int64_t asked_context);

// One of the files as a JSON object, which is empty if there is no such file.
io::Json json_in(const io::HfFiles& files, const std::string& name);

// Writes config.json, generation_config.json and the tokenizer's files.
void write_configs(const io::fs::path& folder, const inference::StoredModel& stored, const io::TokenSpec& tokens,
                   bool has_tokenizer, ExportedConfig config, io::StoredAs type);

// export_tokens.cpp: the tokenizer's files and generation_config.json, and in `config` the ids. An imported model keeps
// those of its source, but for what training has changed. `config` is the rest of config.json.
io::HfFiles token_files(const inference::StoredModel& stored, const io::TokenSpec& tokens, bool has_tokenizer,
                        io::Json& config);

}  // namespace cinch::tools::convert
