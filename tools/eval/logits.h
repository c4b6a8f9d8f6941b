#pragma once

#include <filesystem>

#include "tools/eval/token_set.h"

namespace cinch::tools {

// Refuses what write_logits() could not write, or would overwrite.
void check_logits_file(const std::filesystem::path& file, int ranks);

// A .npy array of f32, [sequences, tokens, vocabulary], for the first sequences: a few, if `sequences` is zero. It
// loads the model anew, with a cache.
void write_logits(const std::filesystem::path& file, int64_t sequences, TokenSet& set, inference::Inference& model);

}  // namespace cinch::tools
