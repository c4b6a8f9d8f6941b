// A rank's groups, over all its communicators and streams, form one blocking queue in the order of the host's calls.
#include <nccl.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "tests/emulator/contract.h"
#include "tests/emulator/counts.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/messages.h"
#include "tests/emulator/streams.h"
#include "tests/emulator/transfers.h"

using namespace cinch::emulator;

namespace {

struct UniqueId {
  int id = 0;  // Positive.
  int maker = 0;
};

Handles<ncclComm_t, Communicator> communicators("NCCL communicator");
int group_depth = 0;
std::vector<Transfer> open_group;
std::vector<cudaStream_t> open_streams;
Mark last_group;

// The first use of a link allocates its buffers, 12 MiB for each channel, and maps those of the other end.
ncclResult_t connect(Communicator& communicator, int link) {
  if (link == communicator.rank || !communicator.links.insert(link).second) return ncclSuccess;
  require_no_transfers("the first use of an NCCL link");
  if (setting("CINCH_EMULATED_CONFINED", 0) != 0 && setting("NCCL_P2P_DISABLE", 0) == 0) return ncclUnhandledCudaError;
  const int64_t bytes = std::min(communicator.max_channels, setting("CINCH_EMULATED_CHANNELS", 32)) * (12 << 20);
  size_t free = 0;
  size_t total = 0;
  cudaMemGetInfo(&free, &total);
  if (std::cmp_greater(bytes, free)) return ncclUnhandledCudaError;
  ++counts.allocations;
  nccl_bytes += bytes;
  communicator.buffer_bytes += bytes;
  return ncclSuccess;
}

// NCCL allows both, but is then slower than the caller means it to be.
void check_speed(Communicator& communicator, bool is_pair, cudaStream_t stream) {
  if (communicator.stream == nullptr) communicator.stream = stream;
  require(communicator.stream == stream, "one communicator on two streams: its kernels still run one after another");
  require(!is_pair || communicator.max_channels >= 2 * std::ssize(communicator.world_ranks),
          "maxCTAs = {} among {} ranks leaves a transfer one channel", communicator.max_channels,
          communicator.world_ranks.size());
}

// The group joins all of its streams.
void enqueue_open_group() {
  std::vector<Mark> after{last_group};
  for (cudaStream_t stream : open_streams) after.push_back(end_of(stream));
  queued_transfers += std::ssize(open_group);
  auto work = [group = std::exchange(open_group, {})] {
    run_group(group);
    queued_transfers -= std::ssize(group);
  };
  enqueue(open_streams.front(), std::move(work), std::move(after));
  last_group = end_of(open_streams.front());
  for (cudaStream_t stream : std::exchange(open_streams, {})) enqueue(stream, {}, {last_group});
}

ncclResult_t issue(Kind kind, const void* source, void* destination, size_t count, ncclDataType_t type, ncclRedOp_t op,
                   int peer, ncclComm_t comm, cudaStream_t stream) {
  require((type == ncclFloat32 || type == ncclBfloat16) && op == ncclSum, "only sums of f32 and bf16 are emulated");
  const Call call{kind, type == ncclFloat32 ? Element::kF32 : Element::kBf16, static_cast<int64_t>(count), peer};
  const Transfer transfer{call, communicators.at(comm), source, destination};
  Communicator& communicator = *transfer.communicator;
  require(peer >= 0 && peer < std::ssize(communicator.world_ranks), "NCCL peer or root {} does not exist", peer);
  const bool gives = transfer.gives(communicator.rank);
  const bool takes = transfer.takes(communicator.rank);
  const int64_t ranks = std::ssize(communicator.world_ranks);
  const int64_t given = call.bytes() * (kind == Kind::kReduceScatter ? ranks : 1);
  const int64_t taken = call.bytes() * (kind == Kind::kAllGather ? ranks : 1);
  if (gives) require_device(source, given, "NCCL's send buffer");
  if (takes) require_device(destination, taken, "NCCL's receive buffer");
  if (gives && takes) {
    // In place, a shard lies at its rank's offset in the whole.
    const int64_t offset = static_cast<const char*>(source) - static_cast<char*>(destination);
    const int64_t in_place = communicator.rank * call.bytes() * ((taken > given ? 1 : 0) - (given > taken ? 1 : 0));
    require(offset == in_place || offset >= taken || -offset >= given, "NCCL's buffers overlap without being in place");
  }
  static int64_t calls = 0;
  if (++calls == setting("CINCH_EMULATED_FAILING_CALL", 0) && world_rank() == 1) return ncclSystemError;
  const bool is_pair = kind == Kind::kSend || kind == Kind::kRecv;
  check_speed(communicator, is_pair, stream);
  if (const ncclResult_t status = connect(communicator, is_pair ? peer : -1); status != ncclSuccess) return status;
  ncclGroupStart();
  open_group.push_back(transfer);
  open_streams.push_back(stream);
  return ncclGroupEnd();
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) {
  *version = setting("CINCH_EMULATED_NCCL", 22809);
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  static int drawn = 0;
  const UniqueId id{++drawn * world_size() + world_rank(), world_rank()};
  *uniqueId = {};
  std::memcpy(uniqueId->internal, &id, sizeof(id));
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank) {
  UniqueId id;
  std::memcpy(static_cast<void*>(&id), commId.internal, sizeof(id));
  require(id.id > 0 && id.maker >= 0 && id.maker < world_size(), "an NCCL id is not from ncclGetUniqueId");
  require(rank >= 0 && rank < nranks && nranks <= world_size(), "ncclCommInitRank of rank {} of {}", rank, nranks);
  require(group_depth == 0, "ncclCommInitRank within a group is not emulated");
  run_until(last_group);  // The other ranks may be waiting for it.
  *comm = communicators.add(join(id.id, id.maker, nranks, rank));
  return ncclSuccess;
}

// It frees device memory, which waits for the kernels of all communicators, and its thread waits for its peers'.
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  run_until(last_group);
  leave(*communicators.at(comm));
  nccl_bytes -= communicators.at(comm)->buffer_bytes;
  communicators.remove(comm);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) { return ncclCommDestroy(comm); }

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank, ncclConfig_t* config) {
  const ncclConfig_t fresh = NCCL_CONFIG_INITIALIZER;
  require(config->magic == fresh.magic, "an NCCL configuration did not start as NCCL_CONFIG_INITIALIZER");
  const ncclResult_t status = ncclCommInitRank(comm, nranks, commId, rank);
  if (config->maxCTAs != fresh.maxCTAs) communicators.at(*comm)->max_channels = config->maxCTAs;
  return setting("NCCL_COMM_BLOCKING", 1) == 0 ? ncclInProgress : status;
}

// The one call that may come from another thread.
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  communicators.at(comm);
  *asyncError = setting("CINCH_EMULATED_BROKEN_LINK", 0) != 0 ? ncclRemoteError : ncclSuccess;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) { return result == ncclSuccess ? "no error" : "emulated error"; }

const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  require(group_depth > 0, "ncclGroupEnd without ncclGroupStart");
  if (--group_depth == 0 && !open_group.empty()) enqueue_open_group();
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return issue(Kind::kSend, sendbuff, nullptr, count, datatype, ncclSum, peer, comm, stream);
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return issue(Kind::kRecv, nullptr, recvbuff, count, datatype, ncclSum, peer, comm, stream);
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return issue(Kind::kAllReduce, sendbuff, recvbuff, count, datatype, op, 0, comm, stream);
}

ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return issue(Kind::kReduce, sendbuff, recvbuff, count, datatype, op, root, comm, stream);
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return issue(Kind::kBroadcast, sendbuff, recvbuff, count, datatype, ncclSum, root, comm, stream);
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream) {
  return issue(Kind::kAllGather, sendbuff, recvbuff, sendcount, datatype, ncclSum, 0, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount, ncclDataType_t datatype,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return issue(Kind::kReduceScatter, sendbuff, recvbuff, recvcount, datatype, op, 0, comm, stream);
}
