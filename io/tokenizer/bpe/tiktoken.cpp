#include <algorithm>
#include <unordered_set>

#include "core/parse_number.h"
#include "core/text.h"
#include "core/text_file.h"
#include "core/utf8.h"
#include "io/file/checksum.h"
#include "io/tokenizer/bpe/formats.h"
#include "io/tokenizer/bpe/merges.h"
#include "io/tokenizer/bpe/pattern.h"
#include "io/tokenizer/bpe/scanners.h"

namespace cinch::io::bpe {
namespace {

constexpr const char* kO200kPattern =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|)"
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|)"
    R"(\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

// What a tiktoken file leaves out.
struct Encoding {
  std::string pattern;
  std::vector<AddedToken> special;
};

Encoding llama3() {
  Encoding encoding{kLlama3Pattern};
  const auto add = [&](const std::string& name) {
    encoding.special.push_back({"<|" + name + "|>", 128000 + static_cast<int32_t>(encoding.special.size())});
  };
  for (const char* name :
       {"begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1", "finetune_right_pad_id",
        "step_id", "start_header_id", "end_header_id", "eom_id", "eot_id", "python_tag", "image"}) {
    add(name);
  }
  for (int number = 2; encoding.special.size() < 256; ++number) add(fmt::format("reserved_special_token_{}", number));
  return encoding;
}

// Of the tokens in the order of their ranks, so that line ends do not matter.
uint64_t fingerprint(const std::vector<Token>& tokens) {
  uint64_t sum = 0;
  for (const Token& token : tokens) sum = checksum(std::as_bytes(std::span(token.bytes)), sum + token.id);
  return sum;
}

std::optional<Encoding> published(const std::vector<Token>& tokens) {
  switch (fingerprint(tokens)) {
    case 0xc800ad6eea511e2c:  // r50k_base
    case 0x330882bb51ee4c6b:  // p50k_base
      return Encoding{kGpt2Pattern, {{"<|endoftext|>", 50256}}};
    case 0xbfede7d3eb1e980e:  // cl100k_base
      return Encoding{kCl100kPattern,
                      {{"<|endoftext|>", 100257},
                       {"<|fim_prefix|>", 100258},
                       {"<|fim_middle|>", 100259},
                       {"<|fim_suffix|>", 100260},
                       {"<|endofprompt|>", 100276}}};
    case 0x1f9f8968d6e451ea:  // o200k_base
      return Encoding{kO200kPattern, {{"<|endoftext|>", 199999}, {"<|endofprompt|>", 200018}}};
    case 0x6d01c30ec33f6e96:
      return llama3();
    default:
      return std::nullopt;
  }
}

Encoding described(const fs::path& path, size_t ranks) {
  const Tree description = read_side_file(path);
  const Tree& special = member(description, "special_tokens");
  if (!member(description, "pat_str").is_string() || !special.is_object()) {
    throw InputError(R"({} beside it must hold a "pat_str", and "special_tokens" that map texts to ids)",
                     path.filename().string());
  }
  Encoding encoding{from_rust_syntax(text_of(description, "pat_str"))};
  for (const auto& [text, id] : special.get_ref<const Tree::object_t&>()) {
    encoding.special.push_back({text, checked_id(id, ranks + special.size(), text)});
  }
  std::ranges::sort(encoding.special, {}, &AddedToken::id);
  return encoding;
}

std::optional<std::string> from_base64(std::string_view text) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  uint32_t bits = 0;
  int count = 0;
  for (const char digit : text.substr(0, text.find_last_not_of('=') + 1)) {
    const size_t value = kDigits.find(digit);
    if (value == std::string_view::npos) return std::nullopt;
    bits = bits << 6 | value;
    count += 6;
    if (count >= 8) bytes += static_cast<char>(bits >> (count -= 8));
  }
  return bytes;
}

std::vector<Token> read_ranks(std::string_view text) {
  const size_t most = std::ranges::count(text, ' ');
  std::vector<Token> tokens;
  for (int64_t number = 1; !text.empty(); ++number) {
    const std::string_view line = trim_right(take_line(text));
    if (line.empty()) continue;
    const std::string_view token = line.substr(0, line.find(' '));
    const std::optional<int64_t> rank = parse_number<int64_t>(line.substr(std::min(token.size() + 1, line.size())));
    std::optional<std::string> bytes = from_base64(token);
    if (!bytes || !rank) {
      throw InputError(
          "it is neither a tokenizer.json nor a tiktoken file: line {} is \"{}\", not a token in base 64 and its rank",
          number, printable(line));
    }
    tokens.push_back({*std::move(bytes), checked_id(*rank, most, token)});
  }
  std::ranges::sort(tokens, {}, &Token::id);
  return tokens;
}

void check_tokens(const Definition& definition) {
  std::unordered_set<std::string_view> texts(definition.tokens.size());
  std::unordered_set<int32_t> ids(definition.tokens.size());
  const auto note = [&](std::string_view text, int32_t id) {
    if (!ids.insert(id).second) throw InputError("two tokens have the id {}", id);
    if (!texts.insert(text).second) throw InputError("the token with the id {} is there twice", id);
  };
  for (const Token& token : definition.tokens) note(token.bytes, token.id);
  for (int byte = 0; byte < 256; ++byte) {
    if (!texts.contains(std::string(1, static_cast<char>(byte)))) {
      throw InputError("it has no token for the byte {}, so it may be cut short; copy it again", byte);
    }
  }
  for (const AddedToken& token : definition.added) note(token.text, token.id);
}

}  // namespace

Definition read_tiktoken(std::string_view text, const fs::path& path) {
  Definition definition{.tokens = read_ranks(text), .whole_words_first = true};
  const fs::path side = path.string() + ".json";
  const std::optional<Encoding> encoding =
      is_present(side) ? described(side, definition.tokens.size()) : published(definition.tokens);
  if (!encoding) {
    throw InputError(
        "a tiktoken file holds no pattern or special tokens, and these {} are not those of r50k_base, p50k_base, "
        "cl100k_base, o200k_base or Llama 3. Name the model's tokenizer.json instead, or write {} with the arguments "
        R"(of its tiktoken.Encoding: {{"pat_str": "...", "special_tokens": {{"<|endoftext|>": ID}}}})",
        counted(std::ssize(definition.tokens), "token"), side.string());
  }
  definition.splits.push_back({encoding->pattern, false});
  for (AddedToken token : encoding->special) {
    token.special = true;
    // Llama 3's, which its tokenizer.json puts before every text.
    if (token.text == "<|begin_of_text|>") definition.prefix = {*(definition.bos = token.id)};
    add_token(definition, std::move(token));
  }
  check_tokens(definition);
  find_end_of_text(definition);
  definition.merges = merges_from_ranks(definition);
  return definition;
}

}  // namespace cinch::io::bpe
