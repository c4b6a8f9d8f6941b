#include "core/utf8.h"

#include <utf8.h>
#include <utf8proc.h>

#include <algorithm>

namespace cinch {

void append_character(char32_t code, std::string& text) { utf8::append(code, std::back_inserter(text)); }

int64_t count_characters(std::string_view text) {
  return std::ssize(text) - std::ranges::count_if(text, continues_character);
}

// Not utf8::replace_invalid, which puts one U+FFFD for a run of such bytes.
std::string replace_invalid(std::string_view bytes) {
  std::string text;
  for (size_t at = 0; (at = utf8::find_invalid(bytes)) != std::string_view::npos; bytes.remove_prefix(at + 1)) {
    text.append(bytes.substr(0, at)).append("\ufffd");
  }
  return text.append(bytes);
}

std::u32string code_points(std::string_view bytes) { return utf8::utf8to32(replace_invalid(bytes)); }

bool is_white_space(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(code));
  return (code >= '\t' && code <= '\r') || code == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

std::string_view trim_left(std::string_view text, bool (*is_trimmed)(char32_t)) {
  while (!text.empty()) {
    const auto [code, bytes] = first_character(text);
    if (!is_trimmed(code)) break;
    text.remove_prefix(bytes);
  }
  return text;
}

std::string_view trim_right(std::string_view text, bool (*is_trimmed)(char32_t)) {
  while (!text.empty()) {
    const size_t last = character_start(text, text.size() - 1);
    const auto [code, bytes] = first_character(text.substr(last));
    if (last + bytes != text.size() || !is_trimmed(code)) break;
    text.remove_suffix(bytes);
  }
  return text;
}

}  // namespace cinch
