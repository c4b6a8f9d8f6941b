#pragma once

#include <sys/mman.h>

#include <bit>
#include <cstdint>
#include <new>
#include <vector>

namespace cinch::io::bpe {

// For tables that are read at random, where much of the time would go to translating addresses.
template <typename Value>
struct HugePages {
  using value_type = Value;
  static constexpr size_t kPageBytes = 2 << 20;
  static std::align_val_t alignment(size_t count) {
    return std::align_val_t{count * sizeof(Value) >= kPageBytes ? kPageBytes : 64};
  }

  Value* allocate(size_t count) {
    void* memory = ::operator new(count * sizeof(Value), alignment(count));
    if (count * sizeof(Value) >= kPageBytes) madvise(memory, count * sizeof(Value), MADV_HUGEPAGE);
    return static_cast<Value*>(memory);
  }
  void deallocate(Value* memory, size_t count) { ::operator delete(memory, alignment(count)); }
  bool operator==(const HugePages&) const = default;
};

// A hash table of fixed capacity with open addressing. A key may repeat. Most searches fail, and a Bloom filter small
// enough to stay in the cache answers those.
template <typename Value>
class FlatTable {
 public:
  explicit FlatTable(size_t capacity)
      : slots_(std::bit_ceil(2 * capacity + 8)), filter_(slots_.size()), shift_(64 - std::countr_zero(slots_.size())) {}

  void insert(uint64_t key, Value value) {
    size_t at = home(key);
    filter_[at] |= mark(key);
    while (slots_[at].key != kFree) at = (at + 1) & (slots_.size() - 1);
    slots_[at] = {key, value};
  }

  // The first value inserted under the key that `fits`, or null.
  template <typename Fits>
  const Value* find(uint64_t key, Fits fits) const {
    if ((filter_[home(key)] & mark(key)) == 0) return nullptr;
    for (size_t at = home(key); slots_[at].key != kFree; at = (at + 1) & (slots_.size() - 1)) {
      if (slots_[at].key == key && fits(slots_[at].value)) return &slots_[at].value;
    }
    return nullptr;
  }

 private:
  static constexpr uint64_t kFree = ~uint64_t{0};  // No key has its top bit set.
  struct Slot {
    uint64_t key = kFree;
    Value value{};
  };
  static uint64_t hash(uint64_t key) { return key * 0x9e3779b97f4a7c15; }
  size_t home(uint64_t key) const { return hash(key) >> shift_; }
  uint8_t mark(uint64_t key) const { return 1 << (hash(key) >> (shift_ - 3) & 7); }

  std::vector<Slot, HugePages<Slot>> slots_;
  std::vector<uint8_t> filter_;
  int shift_;
};

}  // namespace cinch::io::bpe
