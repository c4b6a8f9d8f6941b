#pragma once

#include <array>
#include <span>

#include "io/tokenizer/bpe/merges.h"

namespace cinch::io::bpe {

// The ids of the words that one thread has met. It grows to 24 MiB, and then starts afresh whenever it is full.
class WordCache {
 public:
  // Appends the ids of words that lie in `text`. Another encoder than the last one empties the cache.
  void encode(const WordEncoder& encoder, std::string_view text, std::span<const std::string_view> words,
              std::vector<int32_t>& ids);

 private:
  // A word of up to 15 bytes and its length, or a longer word's hash and length. It is never zero.
  struct Key {
    uint64_t low = 0;
    uint64_t high = 0;
    bool operator==(const Key&) const = default;
  };
  struct alignas(32) Slot {
    Key key;
    std::array<int32_t, 3> ids{};  // If they do not fit, or the word is long, the first is their place in spill_.
    uint32_t count = 0;
  };

  static Key key_of(std::string_view word, const char* text_end);
  size_t home(Key key) const;
  Slot& free_slot(Key key);
  void resize(size_t slots);
  void clear();
  void encode_slowly(const WordEncoder& encoder, Key key, std::string_view word, std::vector<int32_t>& ids);
  void remember(Key key, std::string_view word, std::span<const int32_t> ids);

  uint64_t encoder_ = 0;
  std::vector<Slot, HugePages<Slot>> slots_;
  int shift_ = 0;
  size_t used_ = 0;
  std::vector<int32_t> spill_;  // Runs of ids, each followed by its word's bytes if that is long.
};

}  // namespace cinch::io::bpe
