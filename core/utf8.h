#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

namespace cinch {

inline constexpr char32_t kNotUtf8 = 0x110000;

struct Character {
  char32_t code;  // kNotUtf8 for one byte that starts no valid sequence.
  size_t bytes;
};

inline bool continues_character(char byte) { return (byte & 0xc0) == 0x80; }

// The first character of a text that is not empty. Inline, as these are the inner loops of tokenizing.
inline Character first_character(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return {lead, 1};
  if (lead >= 0xc2 && lead < 0xe0 && text.size() > 1 && continues_character(text[1])) {
    return {static_cast<char32_t>((lead & 0x1f) << 6 | (text[1] & 0x3f)), 2};
  }
  const size_t bytes = lead < 0xf0 ? 3 : 4;
  if (lead < 0xe0 || lead > 0xf4 || bytes > text.size()) return {kNotUtf8, 1};
  char32_t code = lead & (0x7f >> bytes);
  for (size_t i = 1; i < bytes; ++i) {
    if (!continues_character(text[i])) return {kNotUtf8, 1};
    code = code << 6 | (text[i] & 0x3f);
  }
  const bool is_overlong = code < (bytes == 3 ? 0x800 : 0x10000);
  const bool is_surrogate = code >= 0xd800 && code < 0xe000;
  return is_overlong || is_surrogate || code >= kNotUtf8 ? Character{kNotUtf8, 1} : Character{code, bytes};
}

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
int64_t count_characters(std::string_view text);

// In both, each byte that is part of no character becomes U+FFFD.
std::string replace_invalid(std::string_view bytes);
std::u32string code_points(std::string_view bytes);

// Unicode's White_Space.
bool is_white_space(char32_t code);
std::string_view trim_left(std::string_view text, bool (*is_trimmed)(char32_t) = is_white_space);
std::string_view trim_right(std::string_view text, bool (*is_trimmed)(char32_t) = is_white_space);

}  // namespace cinch
