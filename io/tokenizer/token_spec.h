#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "io/tokenizer/tokenizer.h"

namespace cinch::io {

// What a model's tokens mean. Preparing, scoring, generating and exporting all go by this, and training records it.
struct TokenSpec {
  Tokenizer tokenizer;         // With the special tokens and chat templates.
  std::optional<int32_t> bos;  // Starts every document and prompt.
  std::optional<int32_t> eos;  // Ends every document.
  std::vector<int32_t> stops;  // Each of these ends generation: `eos`, and those that the model's files name.
  int64_t context = 0;         // The longest sequence that the model was trained on, before fine-tuning too.
  // Whether attention stopped at every `eos` in training, and not only between prepared records.
  bool cuts_at_eos = false;

  // Whether `bos` must go before the first ids of a text. One from a chat template may have it already.
  bool lacks_start(std::span<const int32_t> ids) const;
  // The ids of a prompt, with the start token.
  std::vector<int32_t> encode(std::string_view text) const;
  bool stops_at(int32_t id) const;
  // How many bytes of text an id stands for: none for a special token.
  int64_t text_bytes(int32_t id) const;
};

}  // namespace cinch::io
