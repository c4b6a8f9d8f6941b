#include "tools/generate/whole_text.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "io/file/utf8.h"

namespace cinch::launch {
namespace {

bool is_unfinished(std::string_view bytes) {
  const int wanted = std::countl_one(static_cast<unsigned char>(bytes[0]));
  return wanted <= 4 && std::ssize(bytes) < wanted && wanted > 1 &&
         std::all_of(bytes.begin() + 1, bytes.end(), continues_character);
}

bool is_control(char32_t code) {
  return (code < 0x20 && code != '\n' && code != '\t') || (code >= 0x7f && code < 0xa0);
}

}  // namespace

std::string WholeText::add(std::string_view bytes, bool last) {
  constexpr char32_t kReplacement = 0xfffd;
  held_ += bytes;
  std::string text;
  std::string_view rest = held_;
  while (!rest.empty() && (last || !is_unfinished(rest))) {
    const Character character = first_character(rest);
    if (for_terminal_ && is_control(character.code)) {
      text += fmt::format("\\x{:02x}", static_cast<unsigned>(character.code));
    } else {
      io::append_character(character.code == kNotUtf8 ? kReplacement : character.code, text);
    }
    rest.remove_prefix(character.bytes);
  }
  held_.erase(0, held_.size() - rest.size());
  return text;
}

}  // namespace cinch::launch
