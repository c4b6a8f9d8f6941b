#pragma once

#include <array>
#include <functional>
#include <string_view>

#include "io/tokenizer/bpe/definition.h"

namespace cinch::io::bpe {

// Finds added tokens in text: the leftmost first, and of those the longest.
class AddedTokens {
 public:
  // Takes those of the definition that are, or are not, sought in normalized text.
  AddedTokens(const Definition& definition, bool normalized);

  // Appends their ids, and in between hands each stretch of other text to `encode_rest`.
  void encode(std::string_view text, bool skips_special, std::vector<int32_t>& ids,
              const std::function<void(std::string_view)>& encode_rest) const;

 private:
  size_t next_candidate(std::string_view text, size_t at) const;
  const AddedToken* longest_at_start(std::string_view text) const;

  std::vector<AddedToken> tokens_;         // Sorted by text.
  std::array<uint8_t, 1 << 16> starts_{};  // Whether a token may start with these two bytes.
};

}  // namespace cinch::io::bpe
