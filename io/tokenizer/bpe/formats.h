#pragma once

#include "io/file/files.h"
#include "io/tokenizer/bpe/definition.h"

// The files that hold tokenizers. Each fault is an InputError, to which the caller adds the name of the main file.
namespace cinch::io::bpe {

// Hugging Face's. If the file is called tokenizer.json, the settings beside it name its special tokens.
Definition read_tokenizer_json(std::string_view text, const fs::path& path);

// A token in base 64 and its rank on each line. The pattern and special tokens are those in PATH.json, or else those
// of the published encoding that has these very tokens.
Definition read_tiktoken(std::string_view text, const fs::path& path);

// For a definition of plain bytes or from a tiktoken file.
std::string tokenizer_json(const Definition& definition);
std::string tokenizer_config_json(const Definition& definition);

}  // namespace cinch::io::bpe
