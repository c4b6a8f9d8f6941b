#pragma once

#include "io/tokenizer/tokenizer.h"
#include "train/setup/settings.h"

// A run keeps a copy of its tokenizer, unless that is bytes.
namespace cinch::train {

inline constexpr const char* kTokenizerFolder = "tokenizer";
// `bytes` is also the default of a run on token files. It is believed of a vocabulary of bytes and some padding.
inline constexpr Range kByteVocabularies{256, 513};

struct RunTokenizer {
  io::Tokenizer tokenizer;
  io::fs::path path;  // Where it was found.
};

// The one that data.tokenizer names or, where that is gone, the copy in the run that is resumed or branched from.
// Refuses one that is larger than model.vocab, or that differs from a copy in the run's folder.
RunTokenizer open_tokenizer(const RunSettings& run, bool resumes);

// data.eos, or else the tokenizer's.
std::optional<int32_t> end_of_document(const io::DataSettings& data, const io::Tokenizer& tokenizer);

// Makes the copy, whole or not at all, unless the run has one.
void keep_tokenizer(const io::Tokenizer& tokenizer, const io::fs::path& run);

}  // namespace cinch::train
