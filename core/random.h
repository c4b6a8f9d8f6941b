#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

namespace cinch {

// A counter-based generator: a value depends on (seed, name, index) alone, so any rank can draw any part of a stream.
// Stored runs rely on the data order that it gives, so its output must never change.
class Random {
 public:
  Random(uint64_t seed, std::string_view name);

  // An independent stream, such as one per epoch.
  Random fork(uint64_t index) const { return Random(bits(index)); }

  uint64_t bits(uint64_t index) const;
  // In (0, 1).
  double uniform(uint64_t index) const;
  // Two independent standard normal values.
  std::pair<float, float> normal_pair(uint64_t index) const;
  // Entry `index` of a random permutation of 0 to `count` - 1, in constant time and memory.
  int64_t permuted(int64_t index, int64_t count) const;

 private:
  explicit Random(uint64_t key) : key_(key) {}

  uint64_t key_;
};

}  // namespace cinch
