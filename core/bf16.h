#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

namespace cinch {

struct Bf16 {
  uint16_t bits;
};

inline float widen(float value) { return value; }
inline float widen(Bf16 value) { return std::bit_cast<float>(uint32_t{value.bits} << 16); }

// To the nearest T, and of two the even one.
template <typename T>
T narrow(float value) {
  if constexpr (std::is_same_v<T, Bf16>) {
    const auto bits = std::bit_cast<uint32_t>(std::isnan(value) ? NAN : value);
    return {static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  } else {
    return value;
  }
}

}  // namespace cinch
