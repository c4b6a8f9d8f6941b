#pragma once

#include "inference/stored_model.h"
#include "io/file/json.h"

namespace cinch::tools::convert {

// The tokenizer's files and generation_config.json, and in `config` the ids. An imported model keeps those of its
// source, but for what training has changed. `config` is the rest of config.json.
io::HfFiles token_files(const inference::StoredModel& stored, const io::TokenSpec& tokens, bool has_tokenizer,
                        io::Json& config);

}  // namespace cinch::tools::convert
