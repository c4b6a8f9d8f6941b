#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "io/tokenizer/hf_files.h"

namespace cinch::io {

// Text to ids and back: single bytes, BPE or SentencePiece. Copies share their tables, and may be used on any thread.
class Tokenizer {
 public:
  // Some tokenizers put a space before a text, which does not belong before a later part of it.
  enum class Part { First, Later };
  // In place of an id, before the first.
  static constexpr int32_t kStart = -1;

  // Each byte is its own id.
  Tokenizer() = default;
  // A tokenizer.json, a SentencePiece model, a folder that holds one, or a tiktoken file. Every fault in it is an
  // InputError.
  explicit Tokenizer(const fs::path& path);

  // A copy that encodes the spelling of a special token as ordinary text.
  Tokenizer with_special_as_text() const;

  bool is_bytes() const { return tables_ == nullptr; }
  // One more than the largest id.
  int64_t size() const;
  // The id that `transformers` puts before a text, and the one that ends a document, if the files name them.
  std::optional<int32_t> bos() const;
  std::optional<int32_t> eos() const;
  // The ids that end generation, as a config.json and generation_config.json beside it name them.
  std::span<const int32_t> stops() const;
  // All that its tokenizer.json puts before a text, and after it.
  std::span<const int32_t> prefix() const;
  std::span<const int32_t> suffix() const;

  // Whether the token is found whole in a text, before that is split into words.
  bool is_added(int32_t id) const;
  // Whether it is a mark, and no text.
  bool is_special(int32_t id) const;
  // Whether it has a name such as <|endoftext|>, and so can only end a document.
  bool ends_text(int32_t id) const;
  // Whether it is another, and the chat template writes it within a conversation.
  bool ends_turns(int32_t id) const;
  // As tokenizer.json spells it. Empty for an id with no token.
  std::string name_of(int32_t id) const;

  // Appends the ids of the text alone, with no mark of its start or end.
  void encode(std::string_view text, std::vector<int32_t>& ids, Part part = Part::First) const;
  // The bytes that the ids stand for, which need not be whole UTF-8. An id with no token gives none.
  std::string decode(std::span<const int32_t> ids) const;
  // The same for the ids that follow `previous`, without the space that SentencePiece put before a document.
  std::string decode_after(int32_t previous, std::span<const int32_t> ids) const;

  // Its own files as they are, and what `transformers` needs where it had none. Both that and this class
  // read them back to the same ids.
  HfFiles files() const;
  // Writes those, and what stops() needs, into a folder.
  void save(const fs::path& folder) const;

 private:
  struct Tables;
  std::shared_ptr<const Tables> tables_;
  bool skips_special_ = false;
};

}  // namespace cinch::io
