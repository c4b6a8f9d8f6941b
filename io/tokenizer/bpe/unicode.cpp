#include "io/tokenizer/bpe/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <span>
#include <vector>

#include "core/ensure.h"
#include "core/utf8.h"
#include "io/tokenizer/bpe/unicode_changes.h"

namespace cinch::io::bpe {
namespace {

// No character below this one decomposes, combines with what precedes it, or differs between the versions.
constexpr char32_t kFirstMark = 0x300;

const Change* find(std::span<const Change> changes, char32_t code) {
  const auto found =
      std::partition_point(changes.begin(), changes.end(), [&](const Change& change) { return change.last < code; });
  return found != changes.end() && found->first <= code ? &*found : nullptr;
}

bool is_left_alone(char32_t code) {
  return code == kNotUtf8 || find(kLeftAlone, code) != nullptr || find(kUnassigned, code) != nullptr;
}

int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

// Appends these decomposed characters in NFC, and clears them. The marks are sorted here, as utf8proc's own sort is
// quadratic in their number.
void compose(std::vector<int32_t>& codes, std::string& text) {
  const auto is_mark = [](int32_t code) { return combining_class(code) != 0; };
  for (auto end = codes.begin(); end != codes.end();) {
    const auto begin = std::find_if(end, codes.end(), is_mark);
    end = std::find_if_not(begin, codes.end(), is_mark);
    if (end - begin < 2) continue;
    std::stable_sort(begin, end, [](int32_t a, int32_t b) { return combining_class(a) < combining_class(b); });
  }
  constexpr auto kOptions = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);
  const auto count = utf8proc_normalize_utf32(codes.data(), std::ssize(codes), kOptions);
  for (int64_t i = 0; i < count; ++i) append_character(codes[i], text);
  codes.clear();
}

void decompose(char32_t code, std::vector<int32_t>& codes) {
  std::array<int32_t, 8> parts{};
  const auto count =
      utf8proc_decompose_char(static_cast<int32_t>(code), parts.data(), parts.size(), UTF8PROC_DECOMPOSE, nullptr);
  ensure(count > 0 && count <= std::ssize(parts), "a character decomposes into a few");
  codes.insert(codes.end(), parts.begin(), parts.begin() + count);
}

// NFC's quick check: whether it may change the character, or join it to the one before.
bool fails_quick_check(char32_t code) {
  if (code < kFirstMark || is_left_alone(code)) return false;
  const bool is_jamo = code >= 0x1100 && code < 0x1200;
  if (is_jamo || major_category(code) == 'M') return true;
  std::vector<int32_t> codes;
  decompose(code, codes);
  std::string text;
  compose(codes, text);
  return first_character(text).code != code;
}

// The first such character from `at` on, or the text's size.
size_t find_unnormalized(std::string_view text, size_t at) {
  // Each is worked out when it is first met. Zero is not yet known.
  static std::array<std::atomic<int8_t>, kNotUtf8 + 1> known;
  while ((at = skip_ascii(text, at)) < text.size()) {
    const auto [code, bytes] = first_character(text.substr(at));
    int8_t answer = known[code].load(std::memory_order_relaxed);
    if (answer == 0) known[code].store(answer = fails_quick_check(code) ? 1 : -1, std::memory_order_relaxed);
    if (answer > 0) break;
    at += bytes;
  }
  return at;
}

}  // namespace

char major_category(char32_t code) {
  if (find(kUnassigned, code) != nullptr) return 'C';
  const Change* change = find(kReclassed, code);
  return utf8proc_category_string(static_cast<int32_t>(change != nullptr ? change->stand_in : code))[0];
}

std::string_view to_nfc(std::string_view text, std::string& copy) {
  size_t at = find_unnormalized(text, 0);
  if (at == text.size()) return text;
  copy.clear();
  std::vector<int32_t> codes;
  for (size_t done = 0; done < text.size(); at = find_unnormalized(text, done)) {
    // The character before may take the marks that follow.
    size_t settled = at;
    if (at > done && at < text.size()) {
      const size_t last = std::max(done, character_start(text, at - 1));
      const Character base = first_character(text.substr(last));
      if (last + base.bytes == at && !is_left_alone(base.code)) settled = last;
    }
    if (at > done) compose(codes, copy);
    copy += text.substr(done, settled - done);
    for (done = settled; done <= at && done < text.size();) {
      const Character character = first_character(text.substr(done));
      decompose(character.code, codes);
      done += character.bytes;
    }
  }
  compose(codes, copy);
  return copy;
}

std::string_view with_stand_ins(std::string_view text, std::string& copy) {
  copy.clear();
  for (size_t at = 0; (at = skip_ascii(text, at)) < text.size();) {
    const auto [code, bytes] = first_character(text.substr(at));
    const Change* change = code < kFirstMark ? nullptr : find(kReclassed, code);
    if (change != nullptr || code == kNotUtf8) {
      std::string stand_in;
      append_character(change != nullptr ? change->stand_in : U'\x1a', stand_in);
      ensure(stand_in.size() == bytes, "a stand-in is as long as its character");
      if (copy.empty()) copy = text;
      copy.replace(at, bytes, stand_in);
    }
    at += bytes;
  }
  return copy.empty() ? text : copy;
}

}  // namespace cinch::io::bpe
