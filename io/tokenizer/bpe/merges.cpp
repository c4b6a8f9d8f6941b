#include "io/tokenizer/bpe/merges.h"

#include <algorithm>
#include <atomic>
#include <functional>
#include <queue>

#include "core/error.h"
#include "core/transformed.h"
#include "core/utf8.h"

namespace cinch::io::bpe {
namespace {

constexpr size_t kLongestWord = size_t{1} << 30;
constexpr int32_t kNone = -1;
constexpr int32_t kFirstIds = 288;

std::atomic<uint64_t> encoders_made;

uint64_t joined(int32_t high, int32_t low) { return static_cast<uint64_t>(high) << 32 | static_cast<uint32_t>(low); }
uint64_t key_of(std::string_view word) { return std::hash<std::string_view>()(word) >> 1; }

// Two queues of positions by rank, and then from the left. pop() gives a position and the rank that it was set to.
struct Entry {
  int32_t rank;
  int32_t at;
};

// For a short word, looking at every position is faster than a heap's unpredictable branches.
class ShortQueue {
 public:
  static constexpr size_t kLongest = 48;
  explicit ShortQueue(size_t size) : size_(size) { keys_.fill(kAbsent); }
  // The limits on files and ids keep ranks below 2^24 - 1.
  void set(int32_t at, int32_t rank) { keys_[at] = static_cast<uint32_t>(rank) << 8 | at; }
  Entry pop() const {
    uint32_t least = kAbsent;
    for (size_t at = 0; at < size_; ++at) least = std::min(least, keys_[at]);
    return {least >= kAbsent ? kNone : static_cast<int32_t>(least >> 8), static_cast<int32_t>(least & 0xff)};
  }

 private:
  static constexpr uint32_t kAbsent = static_cast<uint32_t>(kNone) << 8;
  std::array<uint32_t, kLongest> keys_{};
  size_t size_;
};

// It also gives the entries that have been set anew since.
class LongQueue {
 public:
  void set(int32_t at, int32_t rank) {
    if (rank != kNone) heap_.push(joined(rank, at));
  }
  Entry pop() {
    if (heap_.empty()) return {kNone, kNone};
    const uint64_t least = heap_.top();
    heap_.pop();
    return {static_cast<int32_t>(least >> 32), static_cast<int32_t>(least)};
  }

 private:
  std::priority_queue<uint64_t, std::vector<uint64_t>, std::greater<>> heap_;
};

}  // namespace

// A node of a linked list, indexed by where it began.
struct Merger::Symbol {
  int32_t id;
  int32_t previous;
  int32_t next;
  Outcome with_next{};
};

Merger::Merger(const Definition& definition, size_t capacity)
    : unknown_(definition.unknown),
      fuses_unknown_(definition.fuses_unknown),
      pairs_(capacity),
      first_pairs_(kFirstIds * kFirstIds) {
  byte_ids_.fill(kNoId);
  for (const Token& token : definition.is_over_characters() ? definition.fallback : definition.tokens) {
    if (token.bytes.size() == 1) byte_ids_[static_cast<uint8_t>(token.bytes[0])] = token.id;
  }
  if (!definition.is_over_characters()) return;
  character_ids_.emplace(definition.tokens.size());
  for (const Token& token : definition.tokens) {
    if (count_characters(token.bytes) == 1) character_ids_->insert(first_character(token.bytes).code, token.id);
  }
}

inline Merger::Outcome Merger::find(int32_t left, int32_t right) const {
  if (std::max(left, right) < kFirstIds) return first_pairs_[left * kFirstIds + right];
  const Outcome* outcome = pairs_.find(joined(left, right), [](const Outcome& /*outcome*/) { return true; });
  return outcome != nullptr ? *outcome : Outcome{};
}

void Merger::add(const Merge& merge, int32_t rank) {
  if (find(merge.left, merge.right).rank != kNone) return;
  if (std::max(merge.left, merge.right) < kFirstIds) {
    first_pairs_[merge.left * kFirstIds + merge.right] = {rank, merge.result};
  } else {
    pairs_.insert(joined(merge.left, merge.right), {rank, merge.result});
  }
}

void Merger::to_symbols(std::string_view word, std::vector<Symbol>& symbols) const {
  if (word.size() > kLongestWord) throw InputError("the text holds a word of more than 1 GiB; break it up");
  symbols.clear();
  bool follows_unknown = false;
  const auto append = [&](int32_t known) {
    const bool is_dropped = known == kNoId && (unknown_ == kNoId || (fuses_unknown_ && follows_unknown));
    follows_unknown = known == kNoId;
    const auto at = static_cast<int32_t>(symbols.size());
    if (!is_dropped) symbols.push_back({known == kNoId ? unknown_ : known, at - 1, at + 1});
  };
  const auto byte_id = [&](char byte) { return byte_ids_[static_cast<uint8_t>(byte)]; };
  while (character_ids_ && !word.empty()) {
    const Character next = first_character(word);
    const std::string_view bytes = word.substr(0, next.bytes);
    const int32_t* id = character_ids_->find(next.code, [](int32_t /*id*/) { return true; });
    if (id != nullptr || std::ranges::find(bytes, kNoId, byte_id) != bytes.end()) {
      append(id != nullptr ? *id : kNoId);
    } else {
      for (const char byte : bytes) append(byte_id(byte));
    }
    word.remove_prefix(next.bytes);
  }
  for (const char byte : word) append(byte_id(byte));
  if (!symbols.empty()) symbols.back().next = kNone;
}

template <typename Queue>
void Merger::merge(std::span<Symbol> symbols, Queue queue) const {
  const auto offer = [&](int32_t at, Outcome outcome) {
    symbols[at].with_next = outcome;
    queue.set(at, outcome.rank);
  };
  for (int32_t at = 0; at + 1 < std::ssize(symbols); ++at) offer(at, find(symbols[at].id, symbols[at + 1].id));
  for (Entry entry = queue.pop(); entry.rank != kNone; entry = queue.pop()) {
    Symbol& left = symbols[entry.at];
    if (left.with_next.rank != entry.rank) continue;
    offer(left.next, {});
    left.id = left.with_next.id;
    left.next = symbols[left.next].next;
    if (left.next != kNone) symbols[left.next].previous = entry.at;
    offer(entry.at, left.next != kNone ? find(left.id, symbols[left.next].id) : Outcome{});
    if (left.previous != kNone) offer(left.previous, find(symbols[left.previous].id, left.id));
  }
}

void Merger::encode(std::string_view word, std::vector<int32_t>& ids) const {
  thread_local std::vector<Symbol> kept;
  std::vector<Symbol>& symbols = kept;
  to_symbols(word, symbols);
  if (symbols.empty()) return;
  if (symbols.size() <= ShortQueue::kLongest) {
    merge(symbols, ShortQueue(symbols.size()));
  } else {
    merge(symbols, LongQueue());
  }
  for (int32_t at = 0; at != kNone; at = symbols[at].next) ids.push_back(symbols[at].id);
}

WordEncoder::WordEncoder(const Definition& definition)
    : serial_(++encoders_made), merger_(definition, definition.merges.size()) {
  // Backwards, since `tokenizers` gives a pair that is listed twice its later rank.
  for (auto rank = static_cast<int32_t>(definition.merges.size()) - 1; rank >= 0; --rank) {
    merger_.add(definition.merges[rank], rank);
  }
  if (!definition.whole_words_first) return;
  whole_words_.emplace(definition.tokens.size());
  for (const Token& token : definition.tokens) whole_words_->insert(key_of(token.bytes), &token);
}

void WordEncoder::encode(std::string_view word, std::vector<int32_t>& ids) const {
  const auto is_word = [&](const Token* token) { return token->bytes == word; };
  const Token* const* token = whole_words_ ? whole_words_->find(key_of(word), is_word) : nullptr;
  if (token == nullptr) return merger_.encode(word, ids);
  ids.push_back((*token)->id);
}

// Wherever a token forms, the merges inside it are those of its bytes alone. So it only ever forms from one pair: what
// the shorter tokens make of those bytes.
std::vector<Merge> merges_from_ranks(const Definition& definition) {
  std::vector<const Token*> by_length = transformed(definition.tokens, [](const Token& token) { return &token; });
  std::ranges::sort(by_length, {}, [](const Token* token) { return token->bytes.size(); });
  Merger merger(definition, by_length.size());
  std::vector<Merge> merges;
  std::vector<int32_t> parts;
  for (const Token* token : by_length) {
    parts.clear();
    merger.encode(token->bytes, parts);
    if (parts.size() != 2) continue;
    merges.push_back({parts[0], parts[1], token->id});
    merger.add(merges.back(), token->id);
  }
  std::ranges::sort(merges, {}, &Merge::result);
  return merges;
}

}  // namespace cinch::io::bpe
