#include "tools/prepare/json_scanner.h"

#include <algorithm>
#include <bit>
#include <cctype>
#include <charconv>
#include <utility>

#include "core/error.h"
#include "core/text.h"
#include "core/utf8.h"

namespace cinch::io::corpus {
namespace {

constexpr int kDeepest = 128;
constexpr size_t kLongestWord = 1024;
constexpr size_t kStringBytes = 1 << 15;

bool is_high_surrogate(char32_t code) { return code >= 0xd800 && code < 0xdc00; }
bool is_low_surrogate(char32_t code) { return code >= 0xdc00 && code < 0xe000; }

// How many bytes at the start of a string's content stand for themselves.
size_t plain_bytes(std::string_view text) {
  constexpr uint64_t kEachByte = 0x0101010101010101;
  size_t at = 0;
  for (uint64_t word = 0; at + sizeof word <= text.size(); at += sizeof word) {
    std::memcpy(&word, text.data() + at, sizeof word);
    // A subtraction sets the top bit of the first ASCII byte that is smaller.
    const uint64_t borrows =
        (word - ' ' * kEachByte) | ((word ^ '"' * kEachByte) - kEachByte) | ((word ^ '\\' * kEachByte) - kEachByte);
    const uint64_t special = borrows & ~word & 0x80 * kEachByte;
    if (special != 0) return at + std::countr_zero(special) / 8;
  }
  while (at < text.size() && static_cast<uint8_t>(text[at]) >= ' ' && text[at] != '"' && text[at] != '\\') ++at;
  return at;
}

}  // namespace

int JsonScanner::peek() {
  const std::string_view rest = input_.peek();
  return rest.empty() ? kEnd : static_cast<uint8_t>(rest[0]);
}

int JsonScanner::next() {
  for (int letter = peek();; letter = peek()) {
    if (letter != ' ' && letter != '\t' && letter != '\r') return letter;
    input_.skip(1);
  }
}

void JsonScanner::fail(std::string_view expected) {
  const std::string_view rest = input_.peek();
  if (rest.empty() || rest[0] == '\n') {
    input_.fail(fmt::format(
        "the line ends where JSON needs {}; the file is cut short, or its records are not one to a line (`jq -c`)",
        expected));
  }
  const size_t shown = rest.size() > 30 ? character_start(rest, 30) : rest.size();
  input_.fail(fmt::format("JSON needs {} at `{}`; mend or remove the line", expected,
                          printable(rest.substr(0, std::min(shown, rest.find('\n'))))));
}

bool JsonScanner::take(char letter) {
  if (next() != letter) return false;
  input_.skip(1);
  return true;
}

void JsonScanner::expect(char letter) {
  if (!take(letter)) fail(fmt::format("'{}'", letter));
}

void JsonScanner::read_items(char open, char close, const std::function<void()>& read_item) {
  expect(open);
  if (take(close)) return;
  if (++depth_ > kDeepest) input_.fail(fmt::format("the record nests deeper than the limit of {}", kDeepest));
  do {
    read_item();
  } while (take(','));
  if (!take(close)) fail(fmt::format("',' or '{}'", close));
  --depth_;
}

void JsonScanner::read_object(const Sink& read_value) {
  read_items('{', '}', [&] {
    std::string key;
    read_string([&](std::string_view piece) { key += piece.substr(0, kLongestWord - key.size()); });
    expect(':');
    read_value(key);
  });
}

// After the backslash. Gives a unit of UTF-16.
char32_t JsonScanner::read_escape() {
  constexpr std::string_view kLetters = "\"\\/bfnrtu";
  constexpr std::string_view kMeanings = "\"\\/\b\f\n\r\t";
  const size_t which = kLetters.find(static_cast<char>(peek()));
  if (which == std::string_view::npos) fail("one of \"\\/bfnrtu after a backslash");
  input_.skip(1);
  if (which < kMeanings.size()) return kMeanings[which];
  char32_t code = 0;
  for (int i = 0; i < 4; ++i) {
    const int digit = peek();
    if (std::isxdigit(digit) == 0) fail("four hexadecimal digits after \\u");
    code = 16 * code + (digit <= '9' ? digit - '0' : (digit | 0x20) - 'a' + 10);
    input_.skip(1);
  }
  return code;
}

char32_t JsonScanner::stray_surrogate(char32_t code) const {
  if (input_.repairs()) return U'\ufffd';
  input_.fail(
      fmt::format("\\u{:04x} is half of a character; mend the line, or pass --replace-invalid", uint32_t{code}));
}

void JsonScanner::read_string(const Sink& sink) {
  expect('"');
  piece_.clear();
  const auto emit = [&](char32_t code) {
    if (code < 0x80) return piece_.push_back(static_cast<char>(code));
    if (sink)
      append_character(is_high_surrogate(code) || is_low_surrogate(code) ? stray_surrogate(code) : code, piece_);
  };
  const auto hand_over = [&] {
    if (sink) sink(piece_);
    piece_.clear();
  };
  for (char32_t high = 0;;) {  // A surrogate that waits for its other half.
    if (piece_.size() >= kStringBytes) hand_over();
    const std::string_view rest = input_.peek();
    if (rest.starts_with('\\')) {
      input_.skip(1);
      const char32_t code = read_escape();
      const bool is_pair = high != 0 && is_low_surrogate(code);
      if (high != 0) emit(is_pair ? 0x10000 + ((high - 0xd800) << 10) + (code - 0xdc00) : high);
      high = is_high_surrogate(code) ? code : 0;
      if (high == 0 && !is_pair) emit(code);
      continue;
    }
    const size_t plain = plain_bytes(rest);
    if (plain == 0 && !rest.starts_with('"')) fail("a closing quote, or an escape for a control character");
    if (high != 0) emit(std::exchange(high, 0));
    if (plain == 0) break;
    piece_ += rest.substr(0, plain);
    input_.skip(plain);
  }
  hand_over();
  input_.skip(1);
}

// A number or a constant. NaN and Infinity are not JSON, but Python writes them.
void JsonScanner::skip_word() {
  std::string word;
  for (int letter = peek(); std::isalnum(letter) != 0 || letter == '+' || letter == '-' || letter == '.';
       letter = peek()) {
    if (word.size() < kLongestWord) word += static_cast<char>(letter);
    input_.skip(1);
  }
  if (word.empty()) fail("a value");
  double number = 0;
  const bool is_number =
      std::from_chars(word.data(), word.data() + word.size(), number).ptr == word.data() + word.size();
  if (!is_number && word != "true" && word != "false" && word != "null") {
    input_.fail(fmt::format("{} is not a JSON value; mend or remove the line", printable(word)));
  }
}

void JsonScanner::skip_value() {
  switch (next()) {
    case '"':
      return read_string({});
    case '{':
      return read_object([&](std::string_view /*key*/) { skip_value(); });
    case '[':
      return read_items('[', ']', [&] { skip_value(); });
    default:
      return skip_word();
  }
}

}  // namespace cinch::io::corpus
