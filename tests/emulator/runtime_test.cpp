#include <nccl.h>

#include <cmath>

#include "tests/emulator/counts.h"
#include "tests/emulator/fixture.h"
#include "tests/emulator/launch.h"

namespace cinch::emulator {
namespace {

using Runtime = DeviceTest;

TEST_F(Runtime, HostAccessToDeviceMemory) {
  float* values = upload({1});
  EXPECT_EQ(download(values, 1), Floats{1});
  EXPECT_DEATH(*static_cast<volatile float*>(values) = 2, "host access to device memory");
}

TEST_F(Runtime, BadCopies) {
  float* values = on_device(4);
  Floats pageable(4);
  EXPECT_DEATH(cudaMemcpyAsync(values, pageable.data(), 16, cudaMemcpyHostToDevice, stream), "pinned allocation");
  EXPECT_DEATH(cudaMemcpyAsync(values, pinned(5), 20, cudaMemcpyHostToDevice, stream), "device allocation");
  EXPECT_DEATH(cudaMemsetAsync(values, 0, 16, nullptr), "legacy default stream");
  EXPECT_DEATH(cudaStreamCreateWithFlags(&stream, cudaStreamDefault), "blocking stream");
}

TEST_F(Runtime, CopiesReadTheHostLate) {
  float* values = upload({0, 0, 0, 0});
  float* staged = pinned(2);
  cudaMemcpy2DAsync(values, 8, staged, 4, 4, 2, cudaMemcpyHostToDevice, stream);
  std::fill_n(staged, 2, 7);
  EXPECT_EQ(download(values, 4), (Floats{7, 0, 7, 0}));
}

TEST_F(Runtime, MissingStreamWait) {
  float* values = on_device(1);
  cudaEvent_t filled = nullptr;
  cudaEventCreateWithFlags(&filled, cudaEventDisableTiming);
  cudaMemsetAsync(values, 0, 4, other_stream);
  cudaEventRecord(filled, other_stream);
  cudaMemsetAsync(values, 1, 4, other_stream);  // After the event, so the wait must not run it.
  EXPECT_TRUE(std::isnan(download(values, 1)[0]));
  cudaStreamWaitEvent(stream, filled, 0);
  EXPECT_EQ(download(values, 1), Floats{0});
  cudaEventDestroy(filled);
}

TEST_F(Runtime, MissingWaitBeforeAnotherStreamStarts) {
  float* values = on_device(1);
  cudaEvent_t event = nullptr;
  cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  for (const bool waits : {false, true}) {
    int wrong = 0;
    for (int round = 0; round < 32; ++round) {
      cudaMemsetAsync(values, 1, 4, stream);
      cudaEventRecord(event, stream);
      if (waits) cudaStreamWaitEvent(other_stream, event, 0);
      cudaMemsetAsync(values, 0, 4, other_stream);
      cudaEventRecord(event, other_stream);
      cudaStreamWaitEvent(stream, event, 0);
      wrong += download(values, 1)[0] != 0 ? 1 : 0;
    }
    EXPECT_EQ(wrong == 0, waits);
  }
  cudaEventDestroy(event);
}

TEST_F(Runtime, OnlyWaitsThatFindWorkAreCounted) {
  const Counts before = counts;
  cudaMemsetAsync(on_device(1), 0, 4, stream);
  cudaStreamSynchronize(other_stream);
  cudaStreamQuery(stream);
  cudaStreamSynchronize(stream);
  const Counts after = *cinch_emulated_counts();
  EXPECT_EQ(after.host_waits, before.host_waits + 1);
  EXPECT_EQ(after.allocations, before.allocations + 1);
}

TEST_F(Runtime, OutOfMemoryStaysForTheNextCheck) {
  void* memory = nullptr;
  EXPECT_EQ(cudaMalloc(&memory, size_t{81} << 30), cudaErrorMemoryAllocation);
  EXPECT_EQ(cudaGetLastError(), cudaErrorMemoryAllocation);
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
}

TEST_F(Runtime, DeviceWideWaitsDuringATransfer) {
  ncclUniqueId id;
  ncclComm_t alone = nullptr;
  ncclGetUniqueId(&id);
  ncclCommInitRank(&alone, 1, id, 0);
  float* values = upload({1, 2});
  ncclAllReduce(values, values + 1, 1, ncclFloat32, ncclSum, alone, stream);
  EXPECT_DEATH(on_device(1), "cudaMalloc while NCCL work is queued");
  EXPECT_DEATH(cudaFree(values), "cudaFree while NCCL work is queued");
  EXPECT_DEATH(enqueue_kernel(&id, 1, 32, 0, stream, [] {}), "first launch of a kernel while NCCL work is queued");
  EXPECT_EQ(download(values, 2), (Floats{1, 1}));
  ncclCommDestroy(alone);
}

}  // namespace
}  // namespace cinch::emulator
