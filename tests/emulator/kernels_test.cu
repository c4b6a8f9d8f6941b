// Each kernel takes its fault as an argument, so that the same source shows the failure and the cure.
#include <cstdlib>

#include "tests/emulator/fixture.h"

namespace cinch::emulator {
namespace {

using device::cuda::dynamic_shared;
using device::cuda::start_kernel;

constexpr unsigned kAllLanes = ~0U;

class Kernels : public DeviceTest {
 protected:
  ~Kernels() override { unsetenv("CINCH_EMULATED_ORDER"); }

  template <typename... Args>
  void run(void (*kernel)(Args...), dim3 blocks, dim3 threads, size_t shared_floats, Args... args) {
    start_kernel(kernel, blocks, threads, shared_floats * sizeof(float), stream, args...);
    cudaStreamSynchronize(stream);
  }
};

__global__ void twice(float* values, unsigned count) {
  const unsigned block = blockIdx.y * gridDim.x + blockIdx.x;
  const unsigned i = (block * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  if (i < count) values[i] *= 2;
}

TEST_F(Kernels, GlobalOverrun) {
  for (const unsigned count : {50U, 64U}) {  // The second ends at the guard, the first short of it.
    float* values = upload(Floats(count, 1));
    run(twice, {2, 2}, {10, 4}, 0, values, count);
    EXPECT_EQ(download(values, count), Floats(count, 2));
    EXPECT_DEATH(run(twice, 3, 32, 0, values, count + 1), "overrun of .* global memory|AddressSanitizer");
  }
}

TEST_F(Kernels, BadLaunches) {
  float* values = on_device(1);
  float on_host = 0;
  EXPECT_DEATH(run(twice, 1, 1025, 0, values, 1U), "launch of 1025 x 1 x 1 threads");
  EXPECT_DEATH(run(twice, {1, 65536}, 32, 0, values, 1U), "launch of 1 x 65536 x 1 blocks");
  EXPECT_DEATH(run(twice, 1, 32, 12 * 1024 + 1, values, 1U), "bytes of shared memory");
  EXPECT_DEATH(run(twice, 1, 32, 0, &on_host, 1U), "neither device nor pinned");
}

__global__ void reverse(float* out, bool synchronize) {
  float* staged = dynamic_shared();
  staged[threadIdx.x] = threadIdx.x;
  if (synchronize) __syncthreads();
  out[threadIdx.x] = staged[blockDim.x - 1 - threadIdx.x];
}

TEST_F(Kernels, DynamicSharedOverrun) {
  float* out = on_device(64);
  run(reverse, 1, 64, 64, out, true);
  for (const size_t floats : {60, 63}) {
    EXPECT_DEATH(run(reverse, 1, 64, floats, out, true), "overrun of .* dynamic shared memory|AddressSanitizer");
  }
}

TEST_F(Kernels, MissingBarrier) {
  float* out = on_device(1024);
  Floats expected(1024);
  for (int i = 0; i < 1024; ++i) expected[i] = 1023 - i;
  for (const char* order : {"ascending", "descending", "shuffled"}) {
    setenv("CINCH_EMULATED_ORDER", order, 1);
    run(reverse, 2, 1024, 1024, out, true);
    EXPECT_EQ(download(out, 1024), expected);
    run(reverse, 2, 1024, 1024, out, false);
    const Floats wrong = download(out, 1024);
    EXPECT_EQ(std::count_if(wrong.begin(), wrong.end(), [](float value) { return std::isnan(value); }), 512);
  }
}

__global__ void split(unsigned first_path, unsigned second_path) {
  if (threadIdx.x < first_path) {  // NOLINT(bugprone-branch-clone)
    __syncthreads();
  } else if (threadIdx.x < first_path + second_path) {
    __syncthreads();
  }
}

TEST_F(Kernels, DivergentBarrier) {
  run(split, 1, 64, 0, 64U, 0U);
  EXPECT_DEATH(run(split, 1, 64, 0, 32U, 32U), "divergent barrier: threads wait at");
  EXPECT_DEATH(run(split, 1, 64, 0, 32U, 0U), "divergent barrier: 32 of 64");
}

struct alignas(16) Vector {
  float x, y, z, w;
};

__global__ void copy_vector(float* to, float* from) {
  *reinterpret_cast<Vector*>(to) = *reinterpret_cast<const Vector*>(from);
}

TEST_F(Kernels, MisalignedVectorLoad) {
  float* from = upload({0, 1, 2, 3, 4, 5, 6, 7});
  float* to = on_device(4);
  run(copy_vector, 1, 1, 0, to, from + 4);
  EXPECT_EQ(download(to, 4), (Floats{4, 5, 6, 7}));
  EXPECT_DEATH(run(copy_vector, 1, 1, 0, to, from + 2), "misaligned address");
}

__global__ void __launch_bounds__(256) sum_indices(float* __restrict__ out, unsigned threads, unsigned mask) {
  __shared__ float warp_sums[8];  // NOLINT(modernize-avoid-c-arrays)
  if (threadIdx.x >= threads) return;
  float sum = threadIdx.x;
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(mask, sum, distance);
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (unsigned warp = 1; warp < blockDim.x / 32; ++warp) sum += warp_sums[warp];
  out[blockIdx.x] = sum;
}

TEST_F(Kernels, LaneLeavesBeforeShuffle) {
  float* out = on_device(3);
  for (int launch = 0; launch < 8; ++launch) {
    run(sum_indices, 3, 256, 0, out, 256U, kAllLanes);
    EXPECT_EQ(download(out, 3), Floats(3, 255 * 128));
  }
  EXPECT_DEATH(run(sum_indices, 1, 32, 0, out, 31U, kAllLanes), "names lanes 0xffffffff, but lanes 0x7fffffff came");
  EXPECT_DEATH(run(sum_indices, 1, 32, 0, out, 16U, 0xffffU), "reads a lane that its mask does not name");
}

__global__ void functions(float* out) {
  out[0] = __bfloat162float(__float2bfloat16_rn(257)) * rsqrtf(4) + __expf(0) + __logf(1);
}

TEST_F(Kernels, Functions) {
  float* out = on_device(1);
  run(functions, 1, 1, 0, out);
  EXPECT_EQ(download(out, 1), Floats{129});
}

}  // namespace
}  // namespace cinch::emulator
