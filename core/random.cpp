#include "core/random.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

namespace cinch {
namespace {

constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

// The SplitMix64 finaliser: a bijection in which every input bit reaches every output bit.
uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

}  // namespace

Random::Random(uint64_t seed, std::string_view name) : key_(mix(seed + kGoldenRatio)) {
  for (const char letter : name) key_ = mix(key_ + kGoldenRatio + static_cast<unsigned char>(letter));
}

// The index is mixed before it meets the key, so that no stream is a shifted copy of another.
uint64_t Random::bits(uint64_t index) const { return mix(key_ ^ mix((index + 1) * kGoldenRatio)); }

double Random::uniform(uint64_t index) const { return (static_cast<double>(bits(index) >> 12) + 0.5) * 0x1p-52; }

std::pair<float, float> Random::normal_pair(uint64_t index) const {
  const uint64_t drawn = bits(index);
  const float uniform = (static_cast<float>(drawn >> 32) + 0.5F) * 0x1p-32F;
  const float radius = std::sqrt(-2 * std::log(uniform));
  const float angle = static_cast<float>(drawn & 0xffffffff) * (0x1p-31F * std::numbers::pi_v<float>);
  return {radius * std::cos(angle), radius * std::sin(angle)};
}

// A Feistel network permutes a power of four; walking its cycle until it re-enters the range restricts it to `count`.
int64_t Random::permuted(int64_t index, int64_t count) const {
  constexpr uint64_t kRounds = 8;
  const int half = std::max(2, (static_cast<int>(std::bit_width(static_cast<uint64_t>(count - 1))) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half) - 1;
  auto value = static_cast<uint64_t>(index);
  do {
    uint64_t left = value >> half;
    uint64_t right = value & mask;
    for (uint64_t round = 0; round < kRounds; ++round) {
      left = std::exchange(right, (left + bits(right * kRounds + round)) & mask);
    }
    value = left << half | right;
  } while (value >= static_cast<uint64_t>(count));
  return static_cast<int64_t>(value);
}

}  // namespace cinch
