#pragma once

#include <optional>
#include <string>

#include "inference/stored_model.h"
#include "io/checkpoint/safetensors.h"
#include "io/file/json.h"
#include "tools/convert/hf_config.h"

// A model as `transformers` describes it.
namespace cinch::tools::convert {

// Padding a vocabulary to a round size leaves at most so many ids without a token.
inline constexpr int64_t kMostUnusedIds = 1024;

// Llama if that computes the same, once each tensor is multiplied by its llama_factor(); likewise Mistral and Mixtral,
// for a model that was imported as one. Otherwise cinch's own.
HfFamily family_of(const inference::StoredModel& stored);
double llama_factor(const model::ModelSettings& model, Role role);

// One of the files as a JSON object, which is empty if there is no such file.
io::Json json_in(const io::HfFiles& files, const std::string& name);

// Writes config.json, generation_config.json and the tokenizer's files. `context` is zero for the model's own.
void write_configs(const io::fs::path& folder, const inference::StoredModel& stored,
                   const std::optional<io::Tokenizer>& tokenizer, int64_t context, io::StoredAs type);

// export_tokens.cpp: the tokenizer's files and generation_config.json, and in `config` the ids. An imported model keeps
// those of its source, but for what training has changed. `config` is the rest of config.json.
io::HfFiles token_files(const inference::StoredModel& stored, const io::TokenSpec& tokens, bool has_tokenizer,
                        io::Json& config);

}  // namespace cinch::tools::convert
