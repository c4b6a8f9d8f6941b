#include "io/tokenizer/tokenizer.h"

#include <algorithm>
#include <unordered_map>

#include "core/error.h"
#include "core/text_file.h"
#include "io/tokenizer/bpe/added.h"
#include "io/tokenizer/bpe/formats.h"
#include "io/tokenizer/bpe/merges.h"
#include "io/tokenizer/bpe/pattern.h"
#include "io/tokenizer/bpe/unicode.h"
#include "io/tokenizer/bpe/word_cache.h"

namespace cinch::io {
namespace {

constexpr int kBytes = 256;
constexpr size_t kLargestFile = 64 << 20;
constexpr std::span<const int32_t> kNoIds;

fs::path file_of(const fs::path& path) {
  if (!is_present(path)) {
    throw InputError(
        "there is no tokenizer at {}; name a tokenizer.json, its folder, or a tiktoken file on this machine",
        path.string());
  }
  if (!is_folder(path)) return path;
  for (const char* name : {"tokenizer.json", "tokenizer.model", "spiece.model", "tokenizer/tokenizer.json"}) {
    if (is_present(path / name)) return path / name;
  }
  if (is_present(path / "config.yaml")) {
    throw InputError("{} is a run that keeps no tokenizer; name the one that made its data", path.string());
  }
  throw InputError(
      "{0} holds no tokenizer.json; if it has vocab.json and merges.txt, `transformers` writes one with "
      "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)",
      path.string());
}

bool is_json(std::string_view text) {
  const size_t start = text.find_first_not_of(" \t\n");
  return start != std::string_view::npos && (text[start] == '{' || text[start] == '[');
}

void check_kind(std::string_view text) {
  if (text.empty()) throw InputError("it is empty; copy it again");
  if (text.size() > kLargestFile) throw InputError("it is larger than a tokenizer's limit of 64 MiB");
  if (text.starts_with("version https://git-lfs")) throw InputError("it is a Git LFS pointer; run `git lfs pull`");
  // A protocol buffer that opens with a piece: its text, then its score.
  if (text.size() > 4 && text[0] == '\n' && text[2] == '\n' && text.substr(0, 64).find('\x15') != std::string::npos) {
    throw InputError(
        "a SentencePiece model is not supported; tokenize with its own library and train on the ids, saved as .npy");
  }
}

bpe::Definition definition_of_bytes() {
  bpe::Definition definition;
  for (int byte = 0; byte < kBytes; ++byte) definition.tokens.push_back({{static_cast<char>(byte)}, byte});
  return definition;
}

// As save() writes it for bytes.
bool is_plain_bytes(const bpe::Definition& definition) {
  const auto is_itself = [](const bpe::Token& token) {
    return token.bytes.size() == 1 && static_cast<uint8_t>(token.bytes[0]) == token.id;
  };
  return definition.tokens.size() == kBytes && std::ranges::all_of(definition.tokens, is_itself) &&
         definition.unreachable.empty() && definition.added.empty() && definition.splits.empty() &&
         !definition.is_nfc && !definition.space_before && !definition.eos && !definition.bos;
}

}  // namespace

struct Tokenizer::Tables {
  Tables(bpe::Definition read, HfFiles own_files, std::vector<int32_t> stop_ids);
  void encode(std::string_view text, std::vector<int32_t>& ids) const;
  // The piece lies within the text.
  void split(std::string_view piece, std::string_view text, size_t step, std::vector<int32_t>& ids) const;

  bpe::Definition definition;
  HfFiles files;  // None for a tiktoken file.
  std::vector<int32_t> stops;
  bpe::AddedTokens raw_tokens{definition, false};
  bpe::AddedTokens normalized_tokens{definition, true};
  bpe::WordEncoder words{definition};
  std::vector<bpe::Pattern> patterns;
  std::vector<std::string_view> bytes_by_id;
  std::unordered_map<int32_t, const bpe::AddedToken*> added_by_id;
};

Tokenizer::Tables::Tables(bpe::Definition read, HfFiles own_files, std::vector<int32_t> stop_ids)
    : definition(std::move(read)), files(std::move(own_files)), stops(std::move(stop_ids)) {
  patterns.reserve(definition.splits.size());
  for (const bpe::Split& step : definition.splits) patterns.emplace_back(step);
  const auto note = [&](int32_t id, std::string_view bytes) {
    if (id >= std::ssize(bytes_by_id)) bytes_by_id.resize(id + 1);
    bytes_by_id[id] = bytes;
  };
  for (const bpe::Token& token : definition.tokens) note(token.id, token.bytes);
  for (const bpe::Token& token : definition.unreachable) note(token.id, token.bytes);
  for (const bpe::AddedToken& token : definition.added) {
    note(token.id, token.text);
    added_by_id[token.id] = &token;
  }
  if (definition.bos >= std::ssize(bytes_by_id)) {
    throw InputError("its post_processor adds the id {}, which is not one of its tokens", *definition.bos);
  }
}

void Tokenizer::Tables::encode(std::string_view text, std::vector<int32_t>& ids) const {
  raw_tokens.encode(text, ids, [&](std::string_view raw) {
    std::string copy;
    const std::string_view normalized = definition.is_nfc ? bpe::to_nfc(raw, copy) : raw;
    normalized_tokens.encode(normalized, ids, [&](std::string_view piece) { split(piece, normalized, 0, ids); });
  });
}

void Tokenizer::Tables::split(std::string_view piece, std::string_view text, size_t step,
                              std::vector<int32_t>& ids) const {
  thread_local bpe::WordCache cache;
  thread_local std::array<std::vector<std::string_view>, bpe::kMostSteps> pieces_by_step;
  if (definition.space_before == step && piece[0] != ' ') {
    const std::string spaced = std::string(" ").append(piece);
    return split(spaced, spaced, step, ids);
  }
  if (step == patterns.size()) return cache.encode(words, text, {&piece, 1}, ids);
  std::vector<std::string_view>& pieces = pieces_by_step.at(step);
  pieces.clear();
  patterns[step].split(piece, pieces);
  const bool are_words = step + 1 == patterns.size() && definition.space_before != step + 1;
  if (are_words) return cache.encode(words, text, pieces, ids);
  for (const std::string_view part : pieces) split(part, text, step + 1, ids);
}

Tokenizer::Tokenizer(const fs::path& path) {
  const fs::path name = file_of(path);
  const MappedFile file(name);
  const std::string_view bytes = without_byte_order_mark(file.bytes());
  try {
    check_kind(bytes);
    const std::string text = TextDecoder{name.filename()}.decode(std::string(bytes));
    const bool json = is_json(text);
    bpe::Definition definition = json ? bpe::read_tokenizer_json(text, name) : bpe::read_tiktoken(text, name);
    if (is_plain_bytes(definition)) return;
    const bool has_side_files = json && name.filename() == "tokenizer.json";
    const fs::path folder = fs::absolute(name).parent_path();
    HfFiles files = has_side_files ? read_tokenizer_files(folder) : HfFiles();
    if (json) files["tokenizer.json"] = bytes;
    tables_ = std::make_shared<const Tables>(std::move(definition), std::move(files),
                                             end_ids(has_side_files ? read_config_files(folder) : HfFiles()));
  } catch (const InputError& error) {
    throw InputError("cannot use the tokenizer {}: {}", name.string(), error.what());
  }
}

int64_t Tokenizer::size() const { return is_bytes() ? kBytes : std::ssize(tables_->bytes_by_id); }

std::optional<int32_t> Tokenizer::bos() const { return is_bytes() ? std::nullopt : tables_->definition.bos; }

std::optional<int32_t> Tokenizer::eos() const { return is_bytes() ? std::nullopt : tables_->definition.eos; }

std::span<const int32_t> Tokenizer::stops() const { return is_bytes() ? kNoIds : tables_->stops; }

std::span<const int32_t> Tokenizer::prefix() const { return is_bytes() ? kNoIds : tables_->definition.prefix; }

std::span<const int32_t> Tokenizer::suffix() const { return is_bytes() ? kNoIds : tables_->definition.suffix; }

bool Tokenizer::is_added(int32_t id) const { return !is_bytes() && tables_->added_by_id.contains(id); }

bool Tokenizer::is_special(int32_t id) const { return is_added(id) && tables_->added_by_id.at(id)->special; }

bool Tokenizer::ends_text(int32_t id) const { return bpe::is_end_of_text(name_of(id)); }

bool Tokenizer::ends_turns(int32_t id) const {
  if (!is_special(id) || ends_text(id)) return false;
  const auto writes = [&](const std::string& text) {
    return tables_->definition.chat_templates.find(text) != std::string::npos;
  };
  return writes(name_of(id)) || (id == eos() && writes("eos_token"));
}

std::string Tokenizer::name_of(int32_t id) const {
  return is_added(id) ? decode({&id, 1}) : bpe::to_byte_level(decode({&id, 1}));
}

void Tokenizer::encode(std::string_view text, std::vector<int32_t>& ids) const {
  if (!is_bytes()) return tables_->encode(text, ids);
  const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
  ids.insert(ids.end(), bytes, bytes + text.size());
}

std::string Tokenizer::decode(std::span<const int32_t> ids) const {
  std::string bytes;
  for (const int32_t id : ids) {
    if (id < 0 || id >= size()) continue;
    if (is_bytes()) {
      bytes += static_cast<char>(id);
    } else {
      bytes += tables_->bytes_by_id[id];
    }
  }
  return bytes;
}

HfFiles Tokenizer::files() const {
  const bpe::Definition bytes = definition_of_bytes();
  const bpe::Definition& definition = is_bytes() ? bytes : tables_->definition;
  HfFiles files = is_bytes() ? HfFiles() : tables_->files;
  if (files.empty()) files["tokenizer.json"] = bpe::tokenizer_json(definition);
  files.emplace("tokenizer_config.json", bpe::tokenizer_config_json(definition));
  return files;
}

void Tokenizer::save(const fs::path& folder) const {
  HfFiles all = files();
  if (!stops().empty()) all["generation_config.json"] = bpe::Tree{{"eos_token_id", tables_->stops}}.dump() + "\n";
  write_hf_files(all, folder);
}

}  // namespace cinch::io
