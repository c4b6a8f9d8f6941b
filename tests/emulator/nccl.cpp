// A rank's groups, over all its communicators and streams, form one blocking queue in the order of the host's calls.
#include <nccl.h>

#include <cstring>
#include <vector>

#include "tests/emulator/contract.h"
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

void count_queued(Communicator& communicator, int64_t change) {
  communicator.queued += change;
  queued_transfers += change;
}

// The group joins all of its streams.
void enqueue_open_group() {
  std::vector<Mark> after{last_group};
  for (cudaStream_t stream : open_streams) after.push_back(end_of(stream));
  for (const Transfer& transfer : open_group) count_queued(*transfer.communicator, 1);
  auto work = [group = std::exchange(open_group, {})]() mutable {
    std::erase_if(group, [](const Transfer& transfer) { return transfer.communicator->aborted; });
    run_group(group);
    for (const Transfer& transfer : group) count_queued(*transfer.communicator, -1);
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
  const Communicator& communicator = *transfer.communicator;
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

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  if (communicators.at(comm)->queued > 0) run_until(last_group);
  communicators.remove(comm);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  Communicator& communicator = *communicators.at(comm);
  communicator.aborted = true;
  count_queued(communicator, -communicator.queued);
  communicators.remove(comm);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank, ncclConfig_t* config) {
  const ncclConfig_t fresh = NCCL_CONFIG_INITIALIZER;
  require(config->magic == fresh.magic, "an NCCL configuration did not start as NCCL_CONFIG_INITIALIZER");
  const ncclResult_t status = ncclCommInitRank(comm, nranks, commId, rank);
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
