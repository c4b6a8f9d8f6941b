#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "device/tensor.h"

// The values of a tensor in host memory.
namespace cinch::device::cpu {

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

[[gnu::cold, gnu::noinline]] inline void refuse_type() { ensure(false, "a kernel's tensors have their types"); }

template <typename T = float>
[[gnu::always_inline]] inline T* row(const Tensor& tensor, int64_t index) {
  constexpr DType kType = std::is_same_v<T, Bf16> ? DType::BF16 : std::is_same_v<T, float> ? DType::F32 : DType::I32;
  if (tensor.dtype != kType) refuse_type();
  return reinterpret_cast<T*>(tensor.data) + index * tensor.stride;
}

inline std::byte* row_bytes(const Tensor& tensor, int64_t index) {
  return tensor.data + index * tensor.stride * size_of(tensor.dtype);
}

}  // namespace cinch::device::cpu
