#pragma once

#include <array>
#include <span>
#include <string_view>

#include "io/tokenizer/bpe/definition.h"
#include "io/tokenizer/bpe/flat_table.h"

namespace cinch::io::bpe {

// Turns a word's bytes or characters into ids, by joining the neighbours of the lowest rank, the leftmost first.
class Merger {
 public:
  // Takes the definition's single bytes or characters, and has room for this many merges.
  Merger(const Definition& definition, size_t capacity);

  // Does nothing if the pair has a merge already.
  void add(const Merge& merge, int32_t rank);
  // Appends, in O(n log n).
  void encode(std::string_view word, std::vector<int32_t>& ids) const;

 private:
  struct Outcome {
    int32_t rank = -1;  // If the pair has no merge.
    int32_t id = kNoId;
  };
  struct Symbol;
  Outcome find(int32_t left, int32_t right) const;
  void to_symbols(std::string_view word, std::vector<Symbol>& symbols) const;
  template <typename Queue>
  void merge(std::span<Symbol> symbols, Queue queue) const;

  std::array<int32_t, 256> byte_ids_{};
  std::optional<FlatTable<int32_t>> character_ids_;  // By code point. With these, bytes are only a fallback.
  int32_t unknown_;
  bool fuses_unknown_;
  FlatTable<Outcome> pairs_;
  std::vector<Outcome> first_pairs_;  // Those of the lowest ids, which the single bytes usually have.
};

// A Merger with the definition's merges, which first tries the whole word if the definition says so. It refers to the
// definition's tokens.
class WordEncoder {
 public:
  explicit WordEncoder(const Definition& definition);

  void encode(std::string_view word, std::vector<int32_t>& ids) const;

  // Tells it from all others, past and present.
  uint64_t serial() const { return serial_; }

 private:
  uint64_t serial_;
  Merger merger_;
  std::optional<FlatTable<const Token*>> whole_words_;
};

// The merges that give what tiktoken does, which joins any two neighbours that spell a token, the lowest id first.
std::vector<Merge> merges_from_ranks(const Definition& definition);

}  // namespace cinch::io::bpe
