#pragma once

#include <optional>
#include <string>

#include "inference/stored_model.h"
#include "io/checkpoint/safetensors.h"
#include "io/file/json.h"

// A model as `transformers` describes it.
namespace cinch::tools::convert {

// Padding a vocabulary to a round size leaves at most so many ids without a token.
inline constexpr int64_t kMostUnusedIds = 1024;

// "llama" if a Llama computes the same, once each tensor is multiplied by its llama_factor(); likewise "mistral" and
// "mixtral", for a model that was imported as one. Otherwise "cinch".
std::string model_type(const inference::StoredModel& stored);
// As in the names of its classes: Llama.
std::string family_name(const std::string& type);
double llama_factor(const model::ModelSettings& model, const std::string& tensor);

// One of the files as a JSON object, which is empty if there is no such file.
io::Json json_in(const io::HfFiles& files, const std::string& name);

// Writes config.json, generation_config.json and the tokenizer's files. `context` is zero for the model's own.
void write_configs(const io::fs::path& folder, const inference::StoredModel& stored,
                   const std::optional<io::Tokenizer>& tokenizer, int64_t context, io::StoredAs type);

}  // namespace cinch::tools::convert
