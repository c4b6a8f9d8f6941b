#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "inference/inference.h"
#include "io/data/token_stream.h"
#include "io/tokenizer/token_spec.h"

// The token files that a stored model is measured on, with the checks that they suit it.
namespace cinch::tools {

// With commas between them.
std::string names_of(const io::DataSources& sources);

// The one `named` by --tokenizer, or else the model's own. Nothing if it has none, unless one is needed.
std::optional<io::Tokenizer> tokenizer_of(const inference::Inference& model, const std::vector<std::string>& overrides,
                                          const std::filesystem::path& named, bool is_needed);

struct TokenSources {
  // Of `named`, which are read as data.valid would be, or if there are none, of what the run holds out, which must be
  // unchanged. Refuses text for a model that does not read bytes.
  TokenSources(const inference::Inference& model, const io::DataSources& named,
               const std::optional<io::Tokenizer>& tokenizer);

  // Refuses ids that the tokenizer lacks. Bytes that nobody named are only a guess from the vocabulary, and pass.
  void check_tokenizer(const std::optional<io::Tokenizer>& tokenizer, bool is_named) const;

  io::DataSettings settings;  // With the id that ends a document.
  io::TokenSpec tokens;
  io::DataSources sources;
  bool is_split = false;                        // Whether the streams are only the ends of the sources.
  std::vector<io::TokenStream> streams;         // One for each source.
  std::vector<std::filesystem::path> left_out;  // The training files among those of `named`.
};

}  // namespace cinch::tools
