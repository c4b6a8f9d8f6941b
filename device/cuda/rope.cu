// RoPE with padding. Heads of a size such as 30 start anywhere, so a block stages a run of them in shared memory:
// global memory then sees one aligned read and one aligned write.
#include "device/cuda/kernels.h"
#include "device/cuda/pack.cuh"

namespace cinch::device::cuda {
namespace {

struct RopeShape {
  int heads, rotated, heads_per_block;
  int from_pitch, to_pitch;  // Columns per head.
  float sign;
};

// Where a value is staged. A gap after each round of the 32 banks lets threads that are a pack apart use different
// ones.
__host__ __device__ unsigned skewed(unsigned index) { return index + index / kWarp; }

// Blocks are (token, run of heads).
template <typename T>
__global__ void rope_kernel(View<T> to, View<T> from, View<float> angles, View<int32_t> positions, RopeShape shape) {
  const int64_t token = blockIdx.x;
  const int first = static_cast<int>(blockIdx.y) * shape.heads_per_block;
  const int heads = shape.heads - first < shape.heads_per_block ? shape.heads - first : shape.heads_per_block;
  const int size = static_cast<int>(angles.cols);
  const int half = size / 2;
  float* staged = dynamic_shared();

  const int read = heads * shape.from_pitch;
  CINCH_OWN_PACKS(c, read) {
    const Pack x = load(from.row(token) + first * shape.from_pitch + c, read - c);
    CINCH_EACH(i) staged[skewed(c) + i] = x[i];
  }
  __syncthreads();

  // One pair per thread, so that neighbouring threads use neighbouring banks and angles.
  const float* angle = angles.row(positions.data != nullptr ? static_cast<unsigned>(positions.data[token])
                                                            : blockIdx.x % static_cast<unsigned>(angles.rows));
  const int pairs = (shape.rotated - first < heads ? shape.rotated - first : heads) * half;
  for (int pair = static_cast<int>(threadIdx.x); pair < pairs; pair += static_cast<int>(blockDim.x)) {
    const int i = pair % half;
    const int at = pair / half * shape.from_pitch + i;
    float& low = staged[skewed(at)];
    float& high = staged[skewed(at + half)];
    const float cos = angle[i];
    const float sin = angle[half + i] * shape.sign;
    const float a = low;
    const float b = high;
    low = a * cos - b * sin;
    high = a * sin + b * cos;
  }
  __syncthreads();

  const int written = heads * shape.to_pitch;
  CINCH_OWN_PACKS(c, written) {
    int head = static_cast<int>(c) / shape.to_pitch;
    int within = static_cast<int>(c) % shape.to_pitch;
    Pack y;
    CINCH_EACH(i) {
      y[i] = head < heads && within < size ? staged[skewed(head * shape.from_pitch + within)] : 0.0F;
      if (++within == shape.to_pitch) {
        within = 0;
        ++head;
      }
    }
    store(to.row(token) + first * shape.to_pitch + c, written - c, y);
  }
}

}  // namespace

void KernelStream::rope(const Rope& op) {
  const int64_t from_pitch = op.from.cols / op.heads;
  // Four heads of an even size fill whole packs.
  const int64_t fitting = std::max<int64_t>(1, kMaxThreads * kPack / from_pitch);
  const int64_t per_block = std::min(op.heads, fitting < 4 ? fitting : fitting / 4 * 4);
  const RopeShape shape{static_cast<int>(op.heads),
                        static_cast<int>(op.rotated),
                        static_cast<int>(per_block),
                        static_cast<int>(from_pitch),
                        static_cast<int>(op.to.cols / op.heads),
                        op.inverse ? -1.0F : 1.0F};
  const Grid grid{op.to.rows, threads_for(per_block * from_pitch), skewed(round_up(per_block * from_pitch, kPack)),
                  ceil_div(op.heads, per_block)};
  ensure(grid.shared_floats <= kMaxSharedFloats, "a head fits shared memory");
  with_type(op.to, [&]<typename T>(T) {
    launch(rope_kernel<T>, grid, handle(), op.to, op.from, op.angles, op.positions, shape);
  });
  record("rotation and padding", op.to.bytes() + op.from.bytes());
}

}  // namespace cinch::device::cuda
