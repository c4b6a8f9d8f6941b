#pragma once

#include <cstdint>
#include <type_traits>

#include "core/bf16.h"
#include "device/tensor.h"

// The values of a tensor in host memory.
namespace cinch::device::cpu {

using cinch::narrow;
using cinch::widen;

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
