#include "io/tokenizer/bpe/word_cache.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace cinch::io::bpe {
namespace {

constexpr size_t kFewestSlots = 1 << 10;
constexpr size_t kMostSlots = 1 << 19;
constexpr size_t kMostSpill = 1 << 21;
constexpr size_t kLongestShort = 15;
constexpr size_t kLongestKept = 255;
// The slots of this many words are fetched from memory side by side.
constexpr size_t kGroup = 32;

// For each length, the bits of a short word in the two halves of its key.
constexpr auto kMasks = [] {
  std::array<std::array<uint64_t, 2>, kLongestShort + 1> masks{};
  for (size_t length = 0; length < masks.size(); ++length) {
    for (size_t i = 0; i < length; ++i) masks[length][i / 8] |= uint64_t{0xff} << (8 * (i % 8));
  }
  return masks;
}();

}  // namespace

inline WordCache::Key WordCache::key_of(std::string_view word, const char* text_end) {
  const uint64_t length = std::min(word.size(), kLongestKept) << 56;
  if (word.size() > kLongestShort) return {std::hash<std::string_view>()(word), length};
  std::array<uint64_t, 2> bytes{};
  if (text_end - word.data() >= 16) {
    std::memcpy(bytes.data(), word.data(), 16);
  } else {
    std::memcpy(bytes.data(), word.data(), word.size());
  }
  return {bytes[0] & kMasks[word.size()][0], (bytes[1] & kMasks[word.size()][1]) | length};
}

inline size_t WordCache::home(Key key) const {
  return (key.low * 0x9e3779b97f4a7c15 + key.high * 0xc2b2ae3d27d4eb4f) >> shift_;
}

WordCache::Slot& WordCache::free_slot(Key key) {
  size_t at = home(key);
  while (slots_[at].key.high != 0) at = (at + 1) & (slots_.size() - 1);
  return slots_[at];
}

void WordCache::resize(size_t slots) {
  const auto old = std::exchange(slots_, decltype(slots_)(slots));
  shift_ = 64 - std::countr_zero(slots);
  for (const Slot& slot : old) {
    if (slot.key.high != 0) free_slot(slot.key) = slot;
  }
}

void WordCache::clear() {
  std::ranges::fill(slots_, Slot{});
  used_ = 0;
  spill_.clear();
}

void WordCache::encode(const WordEncoder& encoder, std::string_view text, std::span<const std::string_view> words,
                       std::vector<int32_t>& ids) {
  if (encoder_ != encoder.serial()) {
    *this = {};
    encoder_ = encoder.serial();
    resize(kFewestSlots);
  }
  // NOLINTBEGIN(*-member-init): both are filled before they are read.
  std::array<std::array<uint64_t, 2>, kGroup> keys;
  std::array<int32_t, 4 * kGroup> found;
  // NOLINTEND(*-member-init)
  for (size_t count = 0; !words.empty(); words = words.subspan(count)) {
    count = std::min(kGroup, words.size());
    for (size_t i = 0; i < count; ++i) {
      const Key key = key_of(words[i], text.data() + text.size());
      keys[i] = {key.low, key.high};
      __builtin_prefetch(&slots_[home(key)]);
    }
    int32_t* end = found.data();
    for (size_t i = 0; i < count; ++i) {
      const Key key{keys[i][0], keys[i][1]};
      const Slot* slot = &slots_[home(key)];
      while (slot->key != key && slot->key.high != 0) slot = slot == &slots_.back() ? slots_.data() : slot + 1;
      if (slot->key.high != 0 && slot->count <= slot->ids.size() && words[i].size() <= kLongestShort) {
        std::memcpy(end, slot->ids.data(), sizeof slot->ids);
        end += slot->count;
      } else {
        ids.insert(ids.end(), found.data(), std::exchange(end, found.data()));
        encode_slowly(encoder, key, words[i], ids);
      }
    }
    ids.insert(ids.end(), found.data(), end);
  }
}

void WordCache::encode_slowly(const WordEncoder& encoder, Key key, std::string_view word, std::vector<int32_t>& ids) {
  if (word.size() > kLongestKept) return encoder.encode(word, ids);
  for (size_t at = home(key); slots_[at].key.high != 0; at = (at + 1) & (slots_.size() - 1)) {
    if (slots_[at].key != key) continue;
    const int32_t* begin = spill_.data() + slots_[at].ids[0];
    const int32_t* end = begin + slots_[at].count;
    if (word.size() > kLongestShort && std::memcmp(end, word.data(), word.size()) != 0) continue;
    ids.insert(ids.end(), begin, end);
    return;
  }
  const size_t first = ids.size();
  encoder.encode(word, ids);
  remember(key, word, std::span(ids).subspan(first));
}

void WordCache::remember(Key key, std::string_view word, std::span<const int32_t> ids) {
  if (slots_.size() < kMostSlots && 4 * used_ >= slots_.size()) resize(8 * slots_.size());
  if (4 * used_ >= 3 * kMostSlots || spill_.size() + 2 * kLongestKept > kMostSpill) clear();
  Slot& slot = free_slot(key) = {.key = key, .count = static_cast<uint32_t>(ids.size())};
  ++used_;
  if (ids.size() <= slot.ids.size() && word.size() <= kLongestShort) {
    std::copy(ids.begin(), ids.end(), slot.ids.begin());
    return;
  }
  slot.ids[0] = static_cast<int32_t>(spill_.size());
  spill_.insert(spill_.end(), ids.begin(), ids.end());
  if (word.size() <= kLongestShort) return;
  const size_t end = spill_.size();
  spill_.resize(end + (word.size() + 3) / 4);
  std::memcpy(&spill_[end], word.data(), word.size());
}

}  // namespace cinch::io::bpe
