#pragma once

#include <string_view>
#include <unordered_map>

#include "io/tokenizer/bpe/json_file.h"

namespace cinch::io::bpe {

// By the texts that the tree of a tokenizer.json holds.
using Ids = std::unordered_map<std::string_view, int32_t>;

// An entry of added_tokens, or of added_tokens_decoder.
AddedToken added_token_of(const Tree& entry, int32_t id);

// Adds what the files beside a tokenizer.json declare, as `transformers` does: further tokens, which are special, and
// which start and end a text.
void read_side_files(const fs::path& folder, const Ids& ids, Recipe& recipe);

}  // namespace cinch::io::bpe
