#include "io/tokenizer/tokenizer.h"

#include <algorithm>
#include <unordered_map>

#include "core/error.h"
#include "core/text_file.h"
#include "io/tokenizer/bpe/added.h"
#include "io/tokenizer/bpe/formats.h"
#include "io/tokenizer/bpe/merges.h"
#include "io/tokenizer/bpe/pattern.h"
#include "io/tokenizer/bpe/word_cache.h"
#include "io/tokenizer/sentencepiece.h"

namespace cinch::io {
namespace {

constexpr int kBytes = 256;
constexpr size_t kLargestFile = 64 << 20;
constexpr std::span<const int32_t> kNoIds;

fs::path file_of(const fs::path& path) {
  if (!is_present(path)) {
    throw InputError(
        "there is no tokenizer at {}; name a tokenizer.json, its folder, a .model or a tiktoken file on this machine",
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
  return !definition.is_over_characters() && definition.tokens.size() == kBytes &&
         std::ranges::all_of(definition.tokens, is_itself) && definition.unreachable.empty() &&
         definition.added.empty() && definition.splits.empty() && !definition.is_nfc && !definition.space_before &&
         !definition.eos && !definition.bos;
}

}  // namespace

struct Tokenizer::Tables {
  Tables(bpe::Definition read, HfFiles own_files, std::vector<int32_t> stop_ids, std::optional<SentencePiece> model);
  void encode(std::string_view text, Part part, bool skips_special, std::vector<int32_t>& ids) const;
  // The piece lies within the text. Only one that `may_get_space` heeds `space_before`.
  void split(std::string_view piece, std::string_view text, size_t step, bool may_get_space,
             std::vector<int32_t>& ids) const;

  bpe::Definition definition;
  std::optional<SentencePiece> sentencepiece;  // It then takes all but the added tokens.
  HfFiles files;                               // None for a tiktoken file.
  std::vector<int32_t> stops;
  bpe::AddedTokens raw_tokens{definition, false};
  bpe::AddedTokens normalized_tokens{definition, true};
  bpe::WordEncoder words{definition};
  std::vector<bpe::Pattern> patterns;
  std::vector<std::string_view> bytes_by_id;
  std::unordered_map<int32_t, const bpe::AddedToken*> added_by_id;
};

Tokenizer::Tables::Tables(bpe::Definition read, HfFiles own_files, std::vector<int32_t> stop_ids,
                          std::optional<SentencePiece> model)
    : definition(std::move(read)),
      sentencepiece(std::move(model)),
      files(std::move(own_files)),
      stops(std::move(stop_ids)) {
  patterns.reserve(definition.splits.size());
  for (const bpe::Split& step : definition.splits) patterns.emplace_back(step);
  const auto note = [&](int32_t id, std::string_view bytes) {
    if (id >= std::ssize(bytes_by_id)) bytes_by_id.resize(id + 1);
    bytes_by_id[id] = bytes;
  };
  for (const auto* tokens : {&definition.tokens, &definition.unreachable, &definition.fallback}) {
    for (const bpe::Token& token : *tokens) note(token.id, token.bytes);
  }
  for (const bpe::AddedToken& token : definition.added) {
    note(token.id, token.text);
    added_by_id[token.id] = &token;
  }
  if (definition.bos >= std::ssize(bytes_by_id)) {
    throw InputError("its post_processor adds the id {}, which is not one of its tokens", *definition.bos);
  }
}

void Tokenizer::Tables::encode(std::string_view text, Part part, bool skips_special, std::vector<int32_t>& ids) const {
  const auto may_get_space = [&](bool is_first) {
    return is_first ? part == Part::First : !definition.spaces_only_start;
  };
  raw_tokens.encode(text, skips_special, ids, [&](std::string_view raw) {
    const bool is_first = raw.data() == text.data();
    if (sentencepiece) return sentencepiece->encode(raw, may_get_space(is_first), ids);
    std::string copy;
    const std::string_view normalized = bpe::normalize(definition, raw, !is_first || part == Part::First, copy);
    normalized_tokens.encode(normalized, skips_special, ids, [&](std::string_view piece) {
      // ByteLevel's add_prefix_space is for every part.
      const bool spaces =
          !definition.is_over_characters() || may_get_space(is_first && piece.data() == normalized.data());
      split(piece, normalized, 0, spaces, ids);
    });
  });
}

void Tokenizer::Tables::split(std::string_view piece, std::string_view text, size_t step, bool may_get_space,
                              std::vector<int32_t>& ids) const {
  thread_local bpe::WordCache cache;
  thread_local std::array<std::vector<std::string_view>, bpe::kMostSteps> pieces_by_step;
  if (may_get_space && definition.space_before == step && piece[0] != ' ') {
    const std::string spaced = std::string(" ").append(piece);
    return split(spaced, spaced, step, false, ids);
  }
  if (step == patterns.size()) return cache.encode(words, text, {&piece, 1}, ids);
  std::vector<std::string_view>& pieces = pieces_by_step.at(step);
  pieces.clear();
  patterns[step].split(piece, pieces);
  const bool are_words = step + 1 == patterns.size() && definition.space_before != step + 1;
  if (are_words) return cache.encode(words, text, pieces, ids);
  for (const std::string_view part : pieces) split(part, text, step + 1, true, ids);
}

Tokenizer::Tokenizer(const fs::path& path) {
  const fs::path name = file_of(path);
  const MappedFile file(name);
  const std::string_view bytes = without_byte_order_mark(file.bytes());
  try {
    check_kind(bytes);
    const auto model = SentencePiece::is_model(bytes) ? std::optional(SentencePiece(bytes)) : std::nullopt;
    const std::string text = model ? "" : TextDecoder{name.filename()}.decode(std::string(bytes));
    const bool json = is_json(text);
    const std::string usual_name = model ? "tokenizer.model" : "tokenizer.json";
    const bool has_side_files = (json || model) && name.filename() == usual_name;
    const fs::path folder = fs::absolute(name).parent_path();
    bpe::Definition definition = model  ? model->definition(has_side_files ? folder : "")
                                 : json ? bpe::read_tokenizer_json(text, name)
                                        : bpe::read_tiktoken(text, name);
    if (is_plain_bytes(definition)) return;
    HfFiles files = has_side_files ? read_tokenizer_files(folder) : HfFiles();
    // A copy would be read from that.
    if (model) files.erase("tokenizer.json");
    if (json || model) files[usual_name] = bytes;
    tables_ = std::make_shared<const Tables>(std::move(definition), std::move(files),
                                             end_ids(has_side_files ? read_config_files(folder) : HfFiles()), model);
  } catch (const InputError& error) {
    throw InputError("cannot use the tokenizer {}: {}", name.string(), error.what());
  }
}

Tokenizer Tokenizer::with_special_as_text() const {
  Tokenizer copy = *this;
  copy.skips_special_ = true;
  return copy;
}

int64_t Tokenizer::size() const { return is_bytes() ? kBytes : std::ssize(tables_->bytes_by_id); }

std::optional<int32_t> Tokenizer::bos() const { return is_bytes() ? std::nullopt : tables_->definition.bos; }

std::optional<int32_t> Tokenizer::eos() const { return is_bytes() ? std::nullopt : tables_->definition.eos; }

std::span<const int32_t> Tokenizer::stops() const { return is_bytes() ? kNoIds : tables_->stops; }

std::span<const int32_t> Tokenizer::prefix() const { return is_bytes() ? kNoIds : tables_->definition.prefix; }

std::span<const int32_t> Tokenizer::suffix() const { return is_bytes() ? kNoIds : tables_->definition.suffix; }

bool Tokenizer::is_added(int32_t id) const { return !is_bytes() && tables_->added_by_id.contains(id); }

bool Tokenizer::is_special(int32_t id) const {
  if (is_added(id)) return tables_->added_by_id.at(id)->special;
  return !is_bytes() && std::ranges::binary_search(tables_->definition.controls, id);
}

bool Tokenizer::ends_text(int32_t id) const { return bpe::is_end_of_text(name_of(id)); }

bool Tokenizer::ends_turns(int32_t id) const {
  if (!is_special(id) || ends_text(id)) return false;
  const auto writes = [&](const std::string& text) {
    return tables_->definition.chat_templates.find(text) != std::string::npos;
  };
  return writes(name_of(id)) || (id == eos() && writes("eos_token"));
}

std::string Tokenizer::name_of(int32_t id) const {
  if (is_added(id)) return decode({&id, 1});
  if (!is_bytes() && id >= 0 && id < std::ssize(tables_->definition.names)) return tables_->definition.names[id];
  return bpe::to_byte_level(decode({&id, 1}));
}

void Tokenizer::encode(std::string_view text, std::vector<int32_t>& ids, Part part) const {
  if (!is_bytes()) return tables_->encode(text, part, skips_special_, ids);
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

std::string Tokenizer::decode_after(int32_t previous, std::span<const int32_t> ids) const {
  if (is_bytes() || !tables_->definition.is_over_characters()) return decode(ids);
  const bpe::Definition& definition = tables_->definition;
  std::string bytes;
  for (const int32_t id : ids) {
    const std::string piece = decode({&id, 1});
    const bool is_first =
        previous == kStart || previous == bos() || previous == eos() || (is_special(previous) && !is_added(previous));
    const bool was_spaced = is_first && (definition.prepends_space || definition.space_before);
    bytes.append(piece, was_spaced && piece.starts_with(' ') ? 1 : 0);
    previous = id;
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
