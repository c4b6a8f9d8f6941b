// RoPE with padding. Heads of a size such as 30 start anywhere, so a block stages a run of them in shared memory, as
// they come and as they go: global memory then sees one aligned read and one aligned write. In between, a thread keeps
// to one pair of coordinates through several heads, and so finds its place and its angle once.
#include "device/cuda/kernels.h"
#include "device/cuda/pack.cuh"

namespace cinch::device::cuda {
namespace {

constexpr int64_t kHeadsPerThread = 16;
constexpr int64_t kBytesPerRun = 16 << 10;

struct RopeShape {
  int heads, rotated, heads_per_block;
  int from_pitch, to_pitch;  // Columns per head.
  int out_pack;              // Where the results are staged. With equal pitches they take the inputs' place.
  int groups;                // Of threads. They take the heads in turn.
  float sign;
};

template <typename T>
__device__ __forceinline__ void stage(Stored<T>* to, const T* from, int count) {
  const int step = static_cast<int>(blockDim.x);
  CINCH_NO_UNROLL for (int pack = static_cast<int>(threadIdx.x); pack * kPack < count; pack += 2 * step) {
    const int next = (pack + step) * kPack;
    const Stored<T> first = fetch(from + pack * kPack, count - pack * kPack);
    if (next < count) to[pack + step] = fetch(from + next, count - next);
    to[pack] = first;
  }
}

template <typename T>
__device__ __forceinline__ void unstage(T* to, const T* from, int count) {
  const int whole = is_whole_pack(to, count) ? count / kPack : 0;
  const int step = static_cast<int>(blockDim.x);
  CINCH_NO_UNROLL for (int pack = static_cast<int>(threadIdx.x); pack < whole; pack += step) {
    reinterpret_cast<Stored<T>*>(to)[pack] = reinterpret_cast<const Stored<T>*>(from)[pack];
  }
  CINCH_NO_UNROLL for (int c = whole * kPack + static_cast<int>(threadIdx.x); c < count; c += step) to[c] = from[c];
}

// Blocks are (token, run of heads).
template <typename T>
__global__ void rope_kernel(View<T> to, View<T> from, View<float> angles, View<int32_t> positions, RopeShape shape) {
  const int64_t token = blockIdx.x;
  const int first = static_cast<int>(blockIdx.y) * shape.heads_per_block;
  const int heads = shape.heads - first < shape.heads_per_block ? shape.heads - first : shape.heads_per_block;
  const int half = static_cast<int>(angles.cols) / 2;
  const float* angle = angles.row(positions.data != nullptr ? static_cast<unsigned>(positions.data[token])
                                                            : blockIdx.x % static_cast<unsigned>(angles.rows));
  auto* const packs = reinterpret_cast<Stored<T>*>(dynamic_shared());
  const T* const in = reinterpret_cast<T*>(packs);
  T* const out = reinterpret_cast<T*>(packs + shape.out_pack);
  stage(packs, from.row(token) + first * shape.from_pitch, heads * shape.from_pitch);
  __syncthreads();

  const unsigned pairs = shape.to_pitch / 2;
  const int rotated = shape.rotated - first < heads ? shape.rotated - first : heads;
  const int from_step = shape.groups * shape.from_pitch;
  const int to_step = shape.groups * shape.to_pitch;
  CINCH_NO_UNROLL for (unsigned task = threadIdx.x; task < shape.groups * pairs; task += blockDim.x) {
    int head = static_cast<int>(task / pairs);
    const int i = static_cast<int>(task) - head * static_cast<int>(pairs);
    const T* x = in + head * shape.from_pitch + i;
    T* y = out + head * shape.to_pitch + i;
    if (i < half && head < rotated) {
      const float cos = angle[i];
      const float sin = angle[half + i] * shape.sign;
      CINCH_NO_UNROLL for (; head < rotated; head += shape.groups, x += from_step, y += to_step) {
        const float a = widen(x[0]);
        const float b = widen(x[half]);
        y[0] = narrow<T>(a * cos - b * sin);
        y[half] = narrow<T>(a * sin + b * cos);
      }
    }
    // Pairs beyond the head's own are neighbours in its padding.
    const bool pads = i >= half;
    const int apart = pads ? 1 : half;
    y += pads ? i : 0;
    CINCH_NO_UNROLL for (; head < heads; head += shape.groups, x += from_step, y += to_step) {
      y[0] = pads ? T{} : x[0];
      y[apart] = pads ? T{} : x[half];
    }
  }
  __syncthreads();
  unstage(to.row(token) + first * shape.to_pitch, out, heads * shape.to_pitch);
}

}  // namespace

void move_heads(cudaStream_t stream, const Rope& op) {
  const int64_t from_pitch = op.from.cols / op.heads;
  const int64_t to_pitch = op.to.cols / op.heads;
  // Even runs. Four heads of an even size fill whole packs.
  const int64_t fitting = kBytesPerRun / size_of(op.to.dtype) / std::max(from_pitch, to_pitch) / 4 * 4;
  const int64_t per_block = fitting == 0 ? 1 : round_up(ceil_div(op.heads, ceil_div(op.heads, fitting)), 4);
  const int64_t pairs = to_pitch / 2;
  const int64_t groups = std::max<int64_t>(1, std::min(ceil_div(per_block, kHeadsPerThread), kMaxThreads / pairs));
  const int64_t out_pack = from_pitch == to_pitch ? 0 : ceil_div(per_block * from_pitch, kPack);
  const RopeShape shape{static_cast<int>(op.heads),   static_cast<int>(op.rotated), static_cast<int>(per_block),
                        static_cast<int>(from_pitch), static_cast<int>(to_pitch),   static_cast<int>(out_pack),
                        static_cast<int>(groups),     op.inverse ? -1.0F : 1.0F};
  const int64_t staged = out_pack * kPack + round_up(per_block * to_pitch, kPack);
  const Grid grid{op.to.rows, threads_for(groups * pairs * kPack), ceil_div(staged * size_of(op.to.dtype), kF32Bytes),
                  ceil_div(op.heads, per_block)};
  ensure(grid.shared_floats <= kMaxSharedFloats, "a head fits shared memory");
  with_type(op.to, [&]<typename T>(T) {
    launch(rope_kernel<T>, grid, stream, op.to, op.from, op.angles, op.positions, shape);
  });
}

void KernelStream::rope(const Rope& op) {
  move_heads(handle(), op);
  record("rotation and padding", op.to.bytes() + op.from.bytes());
}

}  // namespace cinch::device::cuda
