#include "tools/generate/whole_text.h"

#include <fmt/core.h>

#include <bit>

#include "core/utf8.h"

namespace cinch::tools {
namespace {

// Of a byte and those that continue it.
bool is_unfinished(std::string_view bytes) {
  const int wanted = std::countl_one(static_cast<unsigned char>(bytes[0]));
  return std::ssize(bytes) < wanted && wanted <= 4;
}

bool is_control(char32_t code) {
  return (code < 0x20 && code != '\n' && code != '\t') || (code >= 0x7f && code < 0xa0);
}

}  // namespace

std::string WholeText::add(std::string_view bytes, bool last) {
  held_ += bytes;
  if (held_.empty()) return "";
  const size_t start = character_start(held_, held_.size() - 1);
  const size_t whole = !last && is_unfinished(held_.substr(start)) ? start : held_.size();
  std::string text;
  for (const char32_t code : code_points(held_.substr(0, whole))) {
    if (for_terminal_ && is_control(code)) {
      text += fmt::format("\\x{:02x}", static_cast<unsigned>(code));
    } else {
      append_character(code, text);
    }
  }
  held_.erase(0, whole);
  return text;
}

}  // namespace cinch::tools
