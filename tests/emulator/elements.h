#pragma once

#include <cuda_bf16.h>

#include <cstdint>

namespace cinch::emulator {

enum class Element : int64_t { kF32, kBf16 };

inline int64_t size_of(Element type) { return type == Element::kF32 ? 4 : 2; }

inline float load(Element type, const void* array, int64_t index) {
  if (type == Element::kF32) return static_cast<const float*>(array)[index];
  return __bfloat162float(static_cast<const __nv_bfloat16*>(array)[index]);
}

inline void store(Element type, void* array, int64_t index, float value) {
  if (type == Element::kF32) {
    static_cast<float*>(array)[index] = value;
  } else {
    static_cast<__nv_bfloat16*>(array)[index] = __float2bfloat16_rn(value);
  }
}

}  // namespace cinch::emulator
