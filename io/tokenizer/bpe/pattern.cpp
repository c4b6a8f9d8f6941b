#include "io/tokenizer/bpe/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstring>
#include <new>
#include <vector>

#include "core/error.h"
#include "core/text.h"
#include "core/utf8.h"
#include "io/tokenizer/bpe/unicode.h"

namespace cinch::io::bpe {
namespace {

constexpr size_t kLongestPattern = 1 << 14;

bool is_punctuation(char letter) { return std::ispunct(static_cast<unsigned char>(letter)) != 0; }

// An escape, the opening of a group, a count in braces, or a single byte.
struct Lexeme {
  std::string_view text;
  bool in_class;
};

size_t lexeme_size(std::string_view rest, bool in_class) {
  const auto through = [&](std::string_view last) {
    return std::min(rest.find_first_of(last, 2), rest.size() - 1) + 1;
  };
  if (rest[0] == '\\')
    return rest.size() > 2 && rest[2] == '{' && std::strchr("pPx", rest[1]) != nullptr ? through("}") : 2;
  if (in_class) return rest.starts_with("&&") ? 2 : 1;
  if (rest.starts_with("(?") || rest.starts_with("(*")) return through(":=!>)");
  if (rest[0] != '{') return 1;
  const size_t size = through("}");
  return size < rest.size() && (rest[size] == '+' || rest[size] == '?') ? size + 1 : size;
}

std::vector<Lexeme> lexemes(std::string_view pattern) {
  if (pattern.size() > kLongestPattern) throw InputError("a pattern is longer than the limit of 16 KiB");
  std::vector<Lexeme> found;
  for (bool in_class = false; !pattern.empty(); pattern.remove_prefix(found.back().text.size())) {
    found.push_back({pattern.substr(0, lexeme_size(pattern, in_class)), in_class});
    in_class = in_class ? pattern[0] != ']' : pattern[0] == '[';
  }
  return found;
}

bool is_read_alike(const Lexeme& lexeme) {
  const std::string_view text = lexeme.text;
  if (text.starts_with("\\p{") || text.starts_with("\\P{")) {
    // General categories only: the engines differ on scripts.
    return (text.size() == 5 || (text.size() == 6 && std::islower(static_cast<unsigned char>(text[4])) != 0)) &&
           std::string_view("LMNPSZC").find(text[3]) != std::string_view::npos;
  }
  if (text.starts_with("\\x{")) return true;
  if (text.size() == 2 && text[0] == '\\') {
    return is_punctuation(text[1]) || std::string_view("sSdDrntfAz ").find(text[1]) != std::string_view::npos;
  }
  if (lexeme.in_class) return text != "[" && text != "&&";
  if (text[0] == '{') return text.back() == '}' && !text.starts_with("{,");
  constexpr std::array<std::string_view, 8> kGroups{"(", "(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"};
  return text[0] != '(' || std::ranges::find(kGroups, text) != kGroups.end();
}

std::string message_of(int error) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(error, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

// What one thread needs to run any pattern.
struct Scratch {
  Scratch() {
    if (!match || !context) throw std::bad_alloc();
    pcre2_jit_stack_assign(context.get(), nullptr, stack.get());
  }
  template <typename Value>
  using Owned = std::unique_ptr<Value, void (*)(Value*)>;
  Owned<pcre2_match_data> match{pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  Owned<pcre2_match_context> context{pcre2_match_context_create(nullptr), pcre2_match_context_free};
  Owned<pcre2_jit_stack> stack{pcre2_jit_stack_create(1 << 15, 1 << 26, nullptr), pcre2_jit_stack_free};
};

}  // namespace

Pattern::Pattern(const Split& step) : scanner_(scanner_for(step)), keeps_gaps_(step.keeps_gaps), source_(step.pattern) {
  if (scanner_ != nullptr) return;
  for (const Lexeme& lexeme : lexemes(source_)) {
    if (is_read_alike(lexeme)) continue;
    throw InputError("the pattern {} uses {}{}, which is not supported, as regular expression engines differ on it",
                     printable(source_), printable(lexeme.text), lexeme.in_class ? " in a class" : "");
  }
  const std::string text = "(*LF)" + source_;
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                            PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error, &offset, nullptr),
              pcre2_code_free);
  if (!code_) throw InputError("the pattern {} is not valid: {}", printable(source_), message_of(error));
  is_jitted_ = pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE) == 0;
}

std::optional<Pattern::Match> Pattern::find(std::string_view text, size_t from) const {
  thread_local const Scratch kept;
  const Scratch& scratch = kept;
  // Enough to back out of the longest run a few times, but not to try all ways of dividing it.
  pcre2_set_match_limit(scratch.context.get(), std::min<size_t>(100'000 + 32 * text.size(), UINT32_MAX));
  const int result = (is_jitted_ ? pcre2_jit_match : pcre2_match)(
      code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from, PCRE2_NO_UTF_CHECK,
      scratch.match.get(), scratch.context.get());
  if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (result < 0) {
    throw InputError("the tokenizer's pattern {} backtracks too much on \"{}\": {}", printable(source_),
                     printable(text.substr(from)), message_of(result));
  }
  const PCRE2_SIZE* offsets = pcre2_get_ovector_pointer(scratch.match.get());
  return Match{offsets[0], offsets[1]};
}

void Pattern::split(std::string_view text, std::vector<std::string_view>& pieces) const {
  if (scanner_ != nullptr) return scanner_(text, pieces);
  std::string copy;
  const std::string_view seen = with_stand_ins(text, copy);
  size_t done = 0;
  const auto advance = [&](size_t end, bool keeps) {
    if (keeps && end > done) pieces.push_back(text.substr(done, end - done));
    done = end;
  };
  for (size_t from = 0; from < seen.size();) {
    const std::optional<Match> match = find(seen, from);
    if (!match || match->begin == seen.size()) break;
    advance(match->begin, keeps_gaps_);
    advance(match->end, true);
    from = done + (match->begin == match->end ? first_character(seen.substr(done)).bytes : 0);
  }
  advance(text.size(), keeps_gaps_);
}

std::string from_rust_syntax(std::string_view pattern) {
  std::string result;
  int depth = 0;
  for (const auto [text, in_class] : lexemes(pattern)) {
    pattern.remove_prefix(text.size());
    depth += in_class ? 0 : text[0] == '(' ? 1 : text[0] == ')' ? -1 : 0;
    const bool ends_match = depth == 0 && (pattern.empty() || pattern[0] == '|');
    if (!in_class && (text == "^" || text == "$")) {
      result += text == "^" ? "\\A" : "\\z";
    } else {
      // Oniguruma has no possessive counts; but where nothing follows, nothing is given back in any case.
      result += ends_match && text.ends_with("}+") ? text.substr(0, text.size() - 1) : text;
    }
  }
  return result;
}

std::string escaped(std::string_view text) {
  std::string result;
  for (const char letter : text) {
    if (is_punctuation(letter)) result += '\\';
    result += letter;
  }
  return result;
}

}  // namespace cinch::io::bpe
