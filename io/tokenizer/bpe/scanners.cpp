#include "io/tokenizer/bpe/scanners.h"

#include <bit>
#include <cstring>

#include "core/utf8.h"
#include "io/tokenizer/bpe/unicode.h"

namespace cinch::io::bpe {
namespace {

enum Kind : uint8_t { kLetter, kNumber, kOther, kSpace, kEnd };
constexpr char32_t kTabulated = 0x10000;
constexpr uint64_t kEachByte = 0x0101010101010101;

Kind kind_of(char32_t code) {
  const char category = major_category(code);
  return category == 'L' ? kLetter : category == 'N' ? kNumber : is_white_space(code) ? kSpace : kOther;
}

const Kind* kinds() {
  static const std::vector<Kind> table = [] {
    std::vector<Kind> all(kTabulated);
    for (char32_t code = 0; code < kTabulated; ++code) all[code] = kind_of(code);
    return all;
  }();
  return table.data();
}

// Each function takes a position, and returns where something that starts there ends.
class Text {
 public:
  explicit Text(std::string_view text) : text_(text) {}

  struct Step {
    Kind kind;
    size_t end;
  };
  [[gnu::always_inline]] Step step(size_t at) const {
    if (at == text_.size()) return {kEnd, at};
    if ((text_[at] & 0x80) == 0) return {kinds_[static_cast<uint8_t>(text_[at])], at + 1};
    return wide_step(at);
  }

  size_t gpt2_word(size_t at) const {
    if (const size_t end = text_[at] == '\'' ? contraction(at, false) : at; end != at) return end;
    const Step first = step(at + (text_[at] == ' ' ? 1 : 0));
    if (first.kind == kLetter) return letters(first.end);
    return first.kind < kSpace ? run(first.kind, first.end) : but_last(at, run(kSpace, at));
  }

  // cl100k differs from Llama 3 only in keeping the white space at the very end whole, and Qwen in its digits.
  template <int kMostDigits, bool kKeepsLastSpace>
  size_t llama3_word(size_t at) const {
    if (const size_t end = text_[at] == '\'' ? contraction(at, true) : at; end != at) return end;
    const Step first = step(at);
    if (first.kind == kNumber) return digits(first.end, kMostDigits - 1);
    if (first.kind == kLetter) return letters(first.end);
    const Step second = step(first.end);
    if (second.kind == kLetter && !is_line_end(at)) return letters(second.end);
    if (first.kind == kOther || (text_[at] == ' ' && second.kind == kOther)) {
      size_t end = run(kOther, first.end);
      while (end < text_.size() && is_line_end(end)) ++end;
      return end;
    }
    const size_t end = run(kSpace, first.end);
    if (kKeepsLastSpace && end == text_.size()) return end;
    for (size_t last = end; last > at; --last) {
      if (is_line_end(last - 1)) return last;
    }
    return but_last(at, end);
  }

  size_t digit_or_gap(size_t at) const {
    for (const size_t start = at; at < text_.size();) {
      const Step next = step(at);
      if (next.kind == kNumber || (next.end - at == 4 && is_new_number(at))) return at == start ? next.end : at;
      at = next.end;
    }
    return at;
  }

 private:
  [[gnu::always_inline]] Step wide_step(size_t at) const {
    const auto [code, bytes] = first_character(text_.substr(at));
    return {code < kTabulated ? kinds_[code] : kind_of(code), at + bytes};
  }

  bool is_new_number(size_t at) const {
    const char32_t code = first_character(text_.substr(at)).code;
    return (code >= 0x11de0 && code <= 0x11de9) || (code >= 0x16ff4 && code <= 0x16ff6);
  }

  bool is_line_end(size_t at) const { return text_[at] == '\n' || text_[at] == '\r'; }

  size_t run(Kind kind, size_t at) const {
    for (Step next = step(at); next.kind == kind; next = step(at)) at = next.end;
    return at;
  }

  // Eight ASCII letters at a time, with no branch on where the word ends.
  size_t letters(size_t at) const {
    for (uint64_t bytes = 0; at + sizeof bytes <= text_.size(); at += sizeof bytes) {
      std::memcpy(&bytes, text_.data() + at, sizeof bytes);
      const uint64_t lower = (bytes | 0x20 * kEachByte) & 0x7f * kEachByte;
      const uint64_t from_a = lower + (0x80 - 'a') * kEachByte;
      const uint64_t past_z = lower + (0x7f - 'z') * kEachByte;
      const uint64_t others = (bytes | ~from_a | past_z) & 0x80 * kEachByte;
      if (others == 0) continue;
      at += std::countr_zero(others) / 8;
      if ((text_[at] & 0x80) == 0) return at;
      break;
    }
    return run(kLetter, at);
  }

  size_t digits(size_t at, int most) const {
    for (Step next = step(at); next.kind == kNumber && most-- > 0; next = step(at)) at = next.end;
    return at;
  }

  // A run of white space leaves its last character, unless that is all, to the word that follows.
  size_t but_last(size_t at, size_t end) const {
    const size_t last = character_start(text_, end - 1);
    return end == text_.size() || last == at ? end : last;
  }

  // `at` if the apostrophe there starts none.
  size_t contraction(size_t at, bool in_any_case) const {
    const auto letter = [&](size_t i) { return at + i < text_.size() ? text_[at + i] | (in_any_case ? 0x20 : 0) : 0; };
    const int first = letter(1);
    if (first == 's' || first == 't' || first == 'm' || first == 'd') return at + 2;
    if (((first == 'r' || first == 'v') && letter(2) == 'e') || (first == 'l' && letter(2) == 'l')) return at + 3;
    const bool is_long_s = text_.substr(at + 1).starts_with("\xc5\xbf");
    return in_any_case && is_long_s ? at + 3 : at;
  }

  std::string_view text_;
  const Kind* kinds_ = kinds();
};

template <size_t (Text::*kWord)(size_t) const>
void scan(std::string_view text, std::vector<std::string_view>& pieces) {
  const Text words(text);
  for (size_t at = 0; at < text.size();) {
    const size_t end = (words.*kWord)(at);
    pieces.emplace_back(text.data() + at, end - at);
    at = end;
  }
}

}  // namespace

Scanner scanner_for(const Split& split) {
  // These four leave no gaps.
  if (split.pattern == kGpt2Pattern) return scan<&Text::gpt2_word>;
  if (split.pattern == kCl100kPattern) return scan<&Text::llama3_word<3, true>>;
  if (split.pattern == kLlama3Pattern) return scan<&Text::llama3_word<3, false>>;
  if (split.pattern == kQwenPattern) return scan<&Text::llama3_word<1, false>>;
  if (split.pattern == kDigitPattern && split.keeps_gaps) return scan<&Text::digit_or_gap>;
  return nullptr;
}

}  // namespace cinch::io::bpe
