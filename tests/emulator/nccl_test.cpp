// For two ranks. Each NcclFault test ends the job, and CTest looks for its report.
#include <cuda_bf16.h>
#include <mpi.h>
#include <nccl.h>

#include <cstdlib>

#include "tests/emulator/fixture.h"
#include "tests/emulator/messages.h"

namespace cinch::emulator {
namespace {

class Nccl : public DeviceTest {
 protected:
  ~Nccl() override {
    ncclCommDestroy(pair);
    ncclCommDestroy(other_pair);
  }

  ncclComm_t join() const {
    ncclUniqueId id;
    if (rank == 0) ncclGetUniqueId(&id);
    MPI_Bcast(&id, sizeof(id), MPI_BYTE, 1, MPI_COMM_WORLD);
    ncclComm_t joined = nullptr;
    ncclCommInitRank(&joined, 2, id, rank);
    return joined;
  }

  void send_then_receive() {
    ncclSend(mine, 4, ncclFloat32, 1 - rank, pair, stream);
    ncclRecv(result, 4, ncclFloat32, 1 - rank, pair, stream);
  }

  const int rank = 1 - world_rank();  // Reversed, to tell the two numberings apart.
  ncclComm_t pair = join();
  ncclComm_t other_pair = join();
  float* mine = upload(Floats(4, rank + 1));
  float* result = upload(Floats(4, 0));
};

using NcclFault = Nccl;

TEST_F(Nccl, AGroupSendsAndReceivesAtOnce) {
  ncclGroupStart();
  send_then_receive();
  ncclGroupEnd();
  EXPECT_EQ(download(result, 4), Floats(4, 2 - rank));
}

TEST_F(Nccl, Collectives) {
  ncclReduce(mine, rank == 1 ? result + 1 : nullptr, 1, ncclFloat32, ncclSum, 1, pair, stream);
  cudaStreamSynchronize(stream);
  // It runs by being earlier in the queue.
  ncclAllReduce(mine, result, 1, ncclFloat32, ncclSum, other_pair, other_stream);
  ncclBroadcast(rank == 1 ? mine : nullptr, result + 2, 1, ncclFloat32, 1, pair, stream);
  EXPECT_EQ(download(result, 4), (Floats{3, 3.0F * rank, 2, 0}));
}

TEST_F(Nccl, ShardsAreSummedAndGatheredInPlace) {
  float* values = upload(Floats{1, 2, 3, 4.0F + rank});
  ncclReduceScatter(values, values + 2 * rank, 2, ncclFloat32, ncclSum, pair, stream);
  ncclAllGather(values + 2 * rank, values, 2, ncclFloat32, pair, stream);
  EXPECT_EQ(download(values, 4), (Floats{2, 4, 6, 9}));
}

TEST_F(Nccl, SumsOfBf16Round) {
  __nv_bfloat16* value = upload(std::vector{__float2bfloat16_rn(rank == 0 ? 256 : 3)});
  ncclAllReduce(value, value, 1, ncclBfloat16, ncclSum, pair, stream);
  EXPECT_EQ(__bfloat162float(download(value, 1)[0]), 260);
}

TEST_F(NcclFault, BothSendFirst) {
  setenv("CINCH_EMULATED_TIMEOUT", "1", 1);
  send_then_receive();
  cudaStreamSynchronize(stream);
}

TEST_F(NcclFault, ALinkIsFirstUsedBehindATransfer) {
  ncclAllReduce(mine, mine, 1, ncclFloat32, ncclSum, pair, stream);
  ncclAllReduce(result, result, 1, ncclFloat32, ncclSum, other_pair, other_stream);
}

TEST_F(NcclFault, ACommunicatorTakesTwoStreams) {
  for (cudaStream_t each : {stream, other_stream}) ncclAllReduce(mine, mine, 1, ncclFloat32, ncclSum, pair, each);
}

TEST_F(NcclFault, CountsDiffer) {
  if (rank == 0) ncclSend(mine, 4, ncclFloat32, 1, pair, stream);
  if (rank == 1) ncclRecv(result, 3, ncclFloat32, 0, pair, stream);
  cudaStreamSynchronize(stream);
}

}  // namespace
}  // namespace cinch::emulator

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  testing::InitGoogleTest(&argc, argv);
  const int status = RUN_ALL_TESTS();
  MPI_Finalize();
  return status;
}
