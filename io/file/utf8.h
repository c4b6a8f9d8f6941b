#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

#include "core/utf8.h"

namespace cinch::io {

// The start of the character that holds the byte at `at`.
inline size_t character_start(std::string_view text, size_t at) {
  for (int back = 0; back < 3 && at > 0 && continues_character(text[at]); ++back) --at;
  return at;
}

// The first byte from `at` on that is not ASCII, or the text's size.
inline size_t skip_ascii(std::string_view text, size_t at) {
  if (at < text.size() && (text[at] & 0x80) != 0) return at;
  for (uint64_t word = 0; at + sizeof word <= text.size(); at += sizeof word) {
    std::memcpy(&word, text.data() + at, sizeof word);
    if ((word & 0x8080808080808080) != 0) break;
  }
  while (at < text.size() && (text[at] & 0x80) == 0) ++at;
  return at;
}

void append_character(char32_t code, std::string& text);

// Unicode's White_Space.
bool is_white_space(char32_t code);

}  // namespace cinch::io
