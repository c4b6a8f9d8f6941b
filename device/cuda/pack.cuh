#pragma once

#include <cuda_bf16.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "device/cuda/launch.cuh"
#include "device/tensor.h"

// What the kernels share: a thread handles a pack of eight neighbouring values as f32, whatever their stored type.
namespace cinch::device::cuda {

using bf16 = __nv_bfloat16;

inline constexpr int kPack = 8;
inline constexpr int kWarp = 32;
inline constexpr int kMaxThreads = 256;

#ifdef __CUDACC__
#define CINCH_UNROLL _Pragma("unroll")
#define CINCH_NO_UNROLL _Pragma("unroll 1")
#else
#define CINCH_UNROLL
#define CINCH_NO_UNROLL
#endif
#define CINCH_EACH(i) CINCH_UNROLL for (int i = 0; i < kPack; ++i)

struct Pack {
  float values[kPack];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

struct alignas(16) SixteenBytes {
  uint32_t words[4];
};

__device__ inline float widen(float value) { return value; }
__device__ inline float widen(bf16 value) { return __bfloat162float(value); }

template <typename T>
__device__ T narrow(float value) {
  if constexpr (std::is_same_v<T, bf16>) {
    return __float2bfloat16_rn(value);
  } else {
    return value;
  }
}

// The value as it will be read back after being stored as a T.
template <typename T>
__device__ float rounded(float value) {
  return widen(narrow<T>(value));
}

template <typename To, typename From>
__device__ To same_bits(From from) {
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

__device__ inline bool is_whole_pack(const void* address, int64_t left) {
  return left >= kPack && reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

// A pack as it lies in memory. A thread waits for a read only when it first widens a value, so a kernel fetches all its
// inputs before it uses one, and their reads overlap.
template <typename T>
struct Stored {
  static constexpr int kPerWord = 4 / sizeof(T);

  __device__ uint32_t& word(int i) { return parts[i / kPerWord / 4].words[i / kPerWord % 4]; }
  __device__ uint32_t word(int i) const { return parts[i / kPerWord / 4].words[i / kPerWord % 4]; }

  __device__ float operator[](int i) const {
    return same_bits<float>(kPerWord == 1 ? word(i) : i % 2 == 0 ? word(i) << 16 : word(i) & 0xffff0000U);
  }
  // Once for each value, starting from zeros.
  __device__ void set(int i, T value) {
    word(i) |= uint32_t{same_bits<std::conditional_t<kPerWord == 1, uint32_t, uint16_t>>(value)} << (i % kPerWord * 16);
  }

  SixteenBytes parts[sizeof(T) / 2];
};

// Reads up to eight of the `left` values at `from`, with zeros after them: in 16-byte accesses where it can.
template <typename T>
__device__ __forceinline__ Stored<T> fetch(const T* from, int64_t left) {
  if (is_whole_pack(from, left)) return *reinterpret_cast<const Stored<T>*>(from);
  Stored<T> stored{};
  CINCH_EACH(i) {
    if (i < left) stored.set(i, from[i]);
  }
  return stored;
}

template <typename T>
__device__ __forceinline__ Pack load(const T* from, int64_t left) {
  const Stored<T> stored = fetch(from, left);
  Pack pack;
  CINCH_EACH(i) pack[i] = stored[i];
  return pack;
}

template <typename T>
__device__ __forceinline__ void store(T* to, int64_t left, const Pack& pack) {
  if (is_whole_pack(to, left)) {
    Stored<T> stored{};
    CINCH_EACH(i) stored.set(i, narrow<T>(pack[i]));
    *reinterpret_cast<Stored<T>*>(to) = stored;
    return;
  }
  CINCH_EACH(i) {
    if (i < left) to[i] = narrow<T>(pack[i]);
  }
}

// A tensor as a kernel sees it.
template <typename T>
struct View {
  View(const Tensor& tensor)
      : data(reinterpret_cast<T*>(tensor.data)), rows(tensor.rows), cols(tensor.cols), stride(tensor.stride) {
    constexpr DType kType = std::is_same_v<T, bf16> ? DType::BF16 : std::is_same_v<T, float> ? DType::F32 : DType::I32;
    ensure(tensor.data == nullptr || tensor.dtype == kType, "a kernel's tensors have their types");
  }

  __device__ T* row(int64_t r) const { return data + r * stride; }
  __device__ Stored<T> fetch(int64_t r, int64_t c) const { return cuda::fetch(row(r) + c, cols - c); }
  __device__ Pack get(int64_t r, int64_t c) const { return load(row(r) + c, cols - c); }
  __device__ void put(int64_t r, int64_t c, const Pack& pack) const { store(row(r) + c, cols - c, pack); }

  T* data;
  int64_t rows, cols, stride;
};

// Calls body(T{}) for the floating type T of `tensor`.
template <typename Body>
void with_type(const Tensor& tensor, const Body& body) {
  switch (tensor.dtype) {
    case DType::F32:
      return body(float{});
    case DType::BF16:
      return body(bf16{});
    case DType::I32:
      ensure(false, "a kernel's tensors have their types");
  }
}

// Likewise body(T{}, S{}), where `stream` has the type of `tensor`, or is f32.
template <typename Body>
void with_types(const Tensor& tensor, const Tensor& stream, const Body& body) {
  if (stream.dtype == DType::BF16) return body(bf16{}, bf16{});
  with_type(tensor, [&](auto type) { body(type, float{}); });
}

// For kernels with one block per row: enough whole warps for a pack each, up to the most.
inline int64_t threads_for(int64_t cols) {
  return std::min<int64_t>(kMaxThreads, round_up(ceil_div(cols, kPack), kWarp));
}

// Within such a kernel, the columns at which the thread's packs start.
#define CINCH_OWN_PACKS(c, cols) for (int64_t c = threadIdx.x * kPack; c < (cols); c += blockDim.x * kPack)

// For kernels with one thread per pack of a tensor.
inline Grid grid_of_packs(const Tensor& tensor) {
  const int64_t packs = tensor.rows * ceil_div(tensor.cols, kPack);
  ensure(packs < INT32_MAX, "a tensor has under 2^34 values");
  return {ceil_div(packs, kMaxThreads), std::min<int64_t>(kMaxThreads, round_up(packs, kWarp))};
}

struct Position {
  int64_t row, col;
};

// The thread's pack in such a kernel. Its row may lie past the last.
__device__ inline Position own_pack(int64_t cols) {
  const auto per_row = static_cast<uint32_t>((cols + kPack - 1) / kPack);
  const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
  return {index / per_row, int64_t{index % per_row} * kPack};
}

// Every thread of the block must call it, and each gets the result.
template <typename Combine>
__device__ float block_reduce(float value, Combine combine) {
  __shared__ float of_warp[kMaxThreads / kWarp];
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffffU, value, distance));
  }
  if (blockDim.x == kWarp) return value;
  __syncthreads();  // The call before may still be reading.
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = of_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, of_warp[warp]);
  return value;
}

__device__ inline float block_sum(float value) {
  return block_reduce(value, [](float a, float b) { return a + b; });
}

// The largest of a row and the sum of exp(value - largest), from one read.
struct Exponentials {
  float largest, sum;
};

template <typename T>
__device__ Exponentials block_exponentials(const T* row, int64_t count) {
  float largest = -3e38F;
  float sum = 0;
  CINCH_OWN_PACKS(c, count) {
    const Pack x = load(row + c, count - c);
    float now = largest;
    CINCH_EACH(i) now = c + i < count ? fmaxf(now, x[i]) : now;
    sum *= __expf(largest - now);
    CINCH_EACH(i) sum += c + i < count ? __expf(x[i] - now) : 0.0F;
    largest = now;
  }
  const float overall = block_reduce(largest, [](float a, float b) { return fmaxf(a, b); });
  return {overall, block_sum(sum * __expf(largest - overall))};
}

}  // namespace cinch::device::cuda
