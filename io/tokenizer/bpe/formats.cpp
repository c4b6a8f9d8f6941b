#include "io/tokenizer/bpe/formats.h"

#include <array>
#include <boost/algorithm/string/replace.hpp>

#include "core/text.h"
#include "core/text_file.h"
#include "core/utf8.h"
#include "io/file/json.h"
#include "io/tokenizer/bpe/unicode.h"

namespace cinch::io::bpe {
namespace {

constexpr int kDeepest = 16;
constexpr int64_t kLargestSideFile = 16 << 20;
constexpr int64_t kMostGaps = 1 << 16;
constexpr int64_t kMostIds = 1 << 23;
constexpr size_t kLongestAddedToken = 1024;

// GPT-2's table: a printable byte of Latin-1 is itself, and the others count up from U+0100.
struct Alphabet {
  constexpr Alphabet() {
    bytes.fill(-1);
    char32_t spare = 0x100;
    for (int byte = 0; byte < 256; ++byte) {
      const bool is_printable = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
      letters[byte] = is_printable ? byte : spare++;
      bytes[letters[byte]] = byte;
    }
  }
  std::array<char32_t, 256> letters{};
  std::array<int, 512> bytes{};
};
constexpr Alphabet kAlphabet;

}  // namespace

void refuse(const std::string& feature) {
  throw InputError(
      "{} is not supported. cinch reads the BPE of GPT-2, Llama 2 and 3, Mistral and Qwen, and any .model file of "
      "SentencePiece; with another kind, tokenize with its own library and train on the ids, saved as .npy",
      feature);
}

Tree parse_object(std::string_view text) {
  if (nests_deeper(text, kDeepest)) throw InputError("it nests deeper than the limit of {}", kDeepest);
  try {
    Tree tree = Tree::parse(text);
    if (!tree.is_object()) throw InputError("it is not a JSON object");
    return tree;
  } catch (const Tree::exception& error) {
    const std::string_view problem = error.what();
    throw InputError("it is not valid JSON ({}); copy it again", printable(problem.substr(problem.find(']') + 2)));
  }
}

Tree read_side_file(const fs::path& path) {
  if (!is_present(path)) return Tree::object();
  const MappedFile file(path);
  try {
    if (file.size() > kLargestSideFile) throw InputError("it is larger than the limit of 16 MiB");
    return parse_object(TextDecoder{path.filename()}.decode(std::string(file.bytes())));
  } catch (const InputError& error) {
    throw InputError("{} beside it: {}", path.filename().string(), error.what());
  }
}

const Tree& member(const Tree& node, const char* key) {
  static const Tree nothing;
  const auto found = node.find(key);
  return found == node.end() ? nothing : *found;
}

bool flag_of(const Tree& node, const char* key) {
  const Tree& value = member(node, key);
  if (!value.is_null() && !value.is_boolean()) throw InputError("\"{}\" must be true or false", key);
  return value.is_boolean() && value.get<bool>();
}

std::string text_of(const Tree& node, const char* key) {
  const Tree& value = member(node, key);
  if (!value.is_null() && !value.is_string()) throw InputError("\"{}\" must be a string", key);
  return value.is_string() ? value.get<std::string>() : "";
}

int32_t checked_id(const Tree& value, size_t count, std::string_view token) {
  const int64_t id = value.is_number_integer() ? value.get<int64_t>() : -1;
  const int64_t limit = std::min(static_cast<int64_t>(count) + kMostGaps, kMostIds);
  if (id < 0 || id >= limit) {
    throw InputError("the id of the token \"{}\" must be a whole number from 0 to {}", printable(token), limit - 1);
  }
  return static_cast<int32_t>(id);
}

void add_token(Definition& definition, AddedToken token) {
  if (token.text.empty() || token.text.size() > kLongestAddedToken) {
    throw InputError("the added token \"{}\" must have 1 to {} bytes", printable(token.text), kLongestAddedToken);
  }
  definition.added.push_back(std::move(token));
}

void add_piece(Definition& definition, std::string_view name, int32_t id, bool is_byte) {
  if (id >= std::ssize(definition.names)) definition.names.resize(id + 1);
  definition.names[id] = name;
  if (is_byte) {
    definition.fallback.push_back({{static_cast<char>(std::stoi(std::string(name.substr(3)), nullptr, 16))}, id});
  } else if (name.find(' ') != std::string_view::npos) {
    definition.unreachable.push_back({std::string(name), id});
  } else {
    definition.tokens.push_back({boost::replace_all_copy(std::string(name), kSpaceMark, " "), id});
  }
}

std::string_view normalize(const Definition& definition, std::string_view text, bool is_start, std::string& copy) {
  if (definition.is_nfc) text = to_nfc(text, copy);
  const bool gets_space = definition.prepends_space && is_start;
  const bool has_mark = definition.is_over_characters() && text.find(kSpaceMark) != std::string_view::npos;
  if (!gets_space && !has_mark) return text;
  copy = boost::replace_all_copy(std::string(gets_space ? " " : "").append(text), kSpaceMark, " ");
  return copy;
}

bool is_end_of_text(std::string_view name) { return name == "<|endoftext|>" || name == "<|end_of_text|>"; }

void find_end_of_text(Definition& definition) {
  for (const AddedToken& token : definition.added) {
    if (!definition.eos && is_end_of_text(token.text)) definition.eos = token.id;
  }
}

std::string to_byte_level(std::string_view bytes) {
  std::string text;
  for (const char byte : bytes) append_character(kAlphabet.letters[static_cast<uint8_t>(byte)], text);
  return text;
}

std::optional<std::string> from_byte_level(std::string_view text) {
  std::string bytes;
  while (!text.empty()) {
    const Character letter = first_character(text);
    if (letter.code >= kAlphabet.bytes.size() || kAlphabet.bytes[letter.code] < 0) return std::nullopt;
    bytes += static_cast<char>(kAlphabet.bytes[letter.code]);
    text.remove_prefix(letter.bytes);
  }
  return bytes;
}

}  // namespace cinch::io::bpe
