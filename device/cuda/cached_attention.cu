// Attention to a cache, whose length is new at every call, so that no library's plan could be kept for it. A block
// takes one query of one head, and reads that head's keys and values once, a key per thread at a time, with a
// running softmax.
#include "device/cuda/kernels.h"
#include "device/cuda/pack.cuh"

namespace cinch::device::cuda {
namespace {

struct Shape {
  int size, group;
  int first_in_group;  // The place of the first query head in its group.
  int strands;         // The output is summed in so many parts, each over every `strands`th key.
  float scale;
  int64_t sequence;
};

template <typename T>
__device__ float dot(const T* a, const T* b, int size) {
  float sum = 0;
  for (int c = 0; c < size; c += kPack) {
    const Pack x = load(a + c, size - c);
    const Pack y = load(b + c, size - c);
    CINCH_EACH(i) sum += x[i] * y[i];
  }
  return sum;
}

struct Cached {
  View<int32_t> positions, rows;
  int window, ring;
};

// Blocks are (query, head).
template <typename T>
__global__ void cached_kernel(View<T> out, View<float> log_sums, View<T> qkv, View<T> cache, Cached tokens,
                              Shape shape) {
  const int thread = static_cast<int>(threadIdx.x);
  const int threads = static_cast<int>(blockDim.x);
  const int head = static_cast<int>(blockIdx.y);
  const int position = tokens.positions.data[blockIdx.x];
  const int keys = tokens.window > 0 && tokens.window <= position ? tokens.window : position + 1;
  const int start = (position + 1 - keys) % tokens.ring;
  cache.data = cache.row(tokens.rows.data[blockIdx.x] - position % tokens.ring);
  const auto cached = [&](int key) { return cache.row(start + key - (start + key < tokens.ring ? 0 : tokens.ring)); };
  const int packs = (shape.size + kPack - 1) / kPack;
  const int64_t key_col = (shape.first_in_group + head) / shape.group * shape.size;
  const T* query = qkv.row(blockIdx.x) + head * shape.size;
  float* weights = dynamic_shared();
  float* parts = weights + threads;  // [strands, packs], each pack one thread's own

  float largest = -3e38F;
  float sum = 0;
  for (int first = 0; first < keys; first += threads) {
    const int count = keys - first < threads ? keys - first : threads;
    const float score =
        thread < count ? shape.scale * dot(query, cached(first + thread) + key_col, shape.size) : -3e38F;
    const float now = fmaxf(largest, block_reduce(score, [](float a, float b) { return fmaxf(a, b); }));
    const float shrink = __expf(largest - now);
    const float weight = thread < count ? __expf(score - now) : 0.0F;
    largest = now;
    sum = sum * shrink + block_sum(weight);
    weights[thread] = weight;
    __syncthreads();
    for (int slot = thread; slot < shape.strands * packs; slot += threads) {
      const int c = slot % packs * kPack;
      Pack part = first == 0 ? Pack{} : load(parts + slot * kPack, kPack);
      CINCH_EACH(i) part[i] *= shrink;
      for (int key = slot / packs; key < count; key += shape.strands) {
        const Pack value = load(cached(first + key) + cache.cols / 2 + key_col + c, shape.size - c);
        CINCH_EACH(i) part[i] += weights[key] * value[i];
      }
      store(parts + slot * kPack, kPack, part);
    }
    __syncthreads();
  }

  for (int c = thread; c < shape.size; c += threads) {
    float total = 0;
    for (int strand = 0; strand < shape.strands; ++strand) total += parts[strand * packs * kPack + c];
    out.row(blockIdx.x)[head * shape.size + c] = narrow<T>(total / sum);
  }
  const int64_t first = blockIdx.x / shape.sequence * shape.sequence;
  if (thread == 0) log_sums.data[first * gridDim.y + head * shape.sequence + blockIdx.x - first] = largest + logf(sum);
}

}  // namespace

void attend_cached(cudaStream_t stream, const Attention& op) {
  const Heads& heads = op.heads;
  constexpr int64_t kThreads = 128;  // Fixed, as it sets the order of the sums.
  const int64_t packs = ceil_div(heads.size, kPack);
  const int64_t strands = std::max<int64_t>(1, kThreads / packs);
  const Grid grid{op.qkv.rows, kThreads, kThreads + strands * packs * kPack, heads.queries.size()};
  ensure(grid.shared_floats <= kMaxSharedFloats, "a head fits shared memory");
  const Shape shape{static_cast<int>(heads.size),
                    static_cast<int>(heads.group),
                    static_cast<int>(heads.queries.begin % heads.group),
                    static_cast<int>(strands),
                    heads.scale,
                    heads.sequence};
  with_type(op.out, [&]<typename T>(T) {
    launch(cached_kernel<T>, grid, stream, op.out, op.log_sums, op.qkv, op.cache,
           Cached{op.positions, op.cache_rows, static_cast<int>(heads.window), static_cast<int>(op.ring)}, shape);
  });
}

}  // namespace cinch::device::cuda
