#include "distributed/nccl/communicator.h"

#include <nccl.h>

#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <thread>
#include <tuple>

#include "device/cuda/runtime.h"
#include "distributed/lane.h"

namespace cinch::distributed::nccl {
namespace {

using device::Tensor;
using device::cuda::check;
using device::cuda::Event;
using Kind = Collective::Kind;

void check_nccl(ncclResult_t status, const char* action) {
  if (status == ncclSuccess) return;
  throw RunError("NCCL failed in {}: {}. {} (NCCL_DEBUG=WARN shows more)", action, ncclGetErrorString(status),
                 ncclGetLastError(nullptr));
}

// Communicators on separate streams can deadlock unless their kernels start in the order of the calls. From 2.26 on,
// NCCL sees to that if asked before its first use.
bool keeps_launch_order() {
  if (version() < 22600) return false;
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 0);
  return std::string_view(std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT")) == "1";
}

// Names one of NCCL's communicators. Its kernels run one after another whatever their streams, so it serves one lane.
// Transfers have one for each sender and receiver, as NCCL shares out a communicator's channels among all members.
struct Line {
  int group = -1;
  bool in_background = false;
  int sender = 0;
  int receiver = 0;

  // Ranks join and leave in this order. In it, a pipeline's pairs do so in a few rounds, not one after another.
  auto order() const {
    const int distance = std::abs(sender - receiver);
    const int round = std::min(sender, receiver) / std::max(distance, 1) % 2;
    return std::tuple(group, in_background, distance, round, sender, receiver);
  }
  bool operator<(const Line& other) const { return order() < other.order(); }
};

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(device::cuda::CudaBackend& backend, World& world, std::vector<Group> groups,
                   const std::vector<Collective>& uses)
      : backend_(backend), groups_(std::move(groups)), rank_(world.rank()) {
    // Otherwise the variable can make any call return before its work is queued, and the events would come too soon.
    setenv("NCCL_COMM_BLOCKING", "1", 1);
    // Where NCCL does not keep the order, one stream for all lanes does.
    for (size_t streams = keeps_launch_order() ? kLanes : 1; streams > 0; --streams) {
      streams_.push_back(device::cuda::make_stream(true));
    }
    for (const Collective& use : uses) communicators_.try_emplace(line_of(use));
    join_lines(world);
    watchdog_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
  }

  // Destroying a communicator waits for its other members, and so does aborting it.
  ~NcclCommunicator() override {
    watchdog_ = {};
    for (auto& [line, communicator] : communicators_) communicator.reset();
  }

  Ticket reserve(const Collective& /*receive*/, Tensor /*tensor*/) override { return mark(); }

  Ticket post(const Collective& collective, Tensor tensor, std::optional<Ticket> reserved) override {
    ensure(tensor.is_packed(), "a message is packed");
    return on_stream(collective, reserved ? *reserved : mark(),
                     [&](cudaStream_t stream) { enqueue(collective, tensor, stream); });
  }

  Ticket post_all_to_all(int group, std::span<const AllToAllPart> parts) override {
    const Collective collective{Kind::AllToAll, -1, group};
    ncclComm_t members = communicator_of(collective);
    return on_stream(collective, mark(), [&](cudaStream_t stream) {
      check_nccl(ncclGroupStart(), "an all-to-all");
      for (const auto& [member, tensor, outgoing] : parts) {
        ensure(tensor.is_packed(), "a message is packed");
        check_nccl(outgoing ? ncclSend(tensor.data, tensor.size(), type_of(tensor), member, members, stream)
                            : ncclRecv(tensor.data, tensor.size(), type_of(tensor), member, members, stream),
                   "an all-to-all");
      }
      check_nccl(ncclGroupEnd(), "an all-to-all");
    });
  }

  void wait(Ticket ticket) override {
    check(cudaStreamWaitEvent(backend_.compute_stream(), events_.at(ticket).get(), 0), "ordering a collective");
    spare_events_.push_back(std::move(events_.extract(ticket).mapped()));
  }

  void poll() override {}

 private:
  static ncclDataType_t type_of(const Tensor& tensor) {
    switch (tensor.dtype) {
      case device::DType::BF16:
        return ncclBfloat16;
      case device::DType::F32:
      case device::DType::I32:
        break;  // Integers are only moved, so their size is all that matters.
    }
    return ncclFloat32;
  }

  Ticket mark() {
    if (spare_events_.empty()) spare_events_.push_back(device::cuda::make_event());
    const Event& event = events_[++last_ticket_] = std::move(spare_events_.back());
    spare_events_.pop_back();
    check(cudaEventRecord(event.get(), backend_.compute_stream()), "ordering a collective");
    return last_ticket_;
  }

  // A wait takes the event as last recorded, so one event can mark first the start and then the end.
  template <typename Enqueue>
  Ticket on_stream(const Collective& collective, Ticket ticket, const Enqueue& enqueue) {
    cudaEvent_t event = events_.at(ticket).get();
    cudaStream_t stream = streams_[lane_of(collective) % streams_.size()].get();
    check(cudaStreamWaitEvent(stream, event, 0), "ordering a collective");
    enqueue(stream);
    check(cudaEventRecord(event, stream), "ordering a collective");
    return ticket;
  }

  Line line_of(const Collective& collective) const {
    if (collective.kind == Kind::Send) return {.sender = rank_, .receiver = collective.peer};
    if (collective.kind == Kind::Receive) return {.sender = collective.peer, .receiver = rank_};
    return {collective.group, collective.in_background};
  }

  Group members_of(const Line& line) const {
    if (line.group >= 0) return groups_[line.group];
    return {std::min(line.sender, line.receiver), std::max(line.sender, line.receiver)};
  }

  ncclComm_t communicator_of(const Collective& collective) const {
    const auto found = communicators_.find(line_of(collective));
    ensure(found != communicators_.end(), "a rank names its collectives when it connects");
    return found->second.get();
  }

  // A line's first member makes its id.
  void join_lines(World& world) {
    std::map<Line, ncclUniqueId> own_ids;
    together(world, [&] {
      for (const auto& [line, communicator] : communicators_) {
        if (members_of(line).front() == rank_) check_nccl(ncclGetUniqueId(&own_ids[line]), "starting");
      }
    });
    const std::vector<std::map<Line, ncclUniqueId>> ids = all_gather(world, own_ids);
    for (auto& [line, communicator] : communicators_) {
      const Group members = members_of(line);
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      if (line.group < 0) config.maxCTAs = kTransferChannels;
      ncclComm_t joined = nullptr;
      check_nccl(ncclCommInitRankConfig(&joined, static_cast<int>(members.size()), ids[members.front()].at(line),
                                        index_in(members, rank_), &config),
                 "connecting the ranks");
      communicator = device::cuda::own(joined, ncclCommDestroy);
    }
  }

  static int index_in(const Group& group, int rank) {
    return static_cast<int>(std::ranges::lower_bound(group, rank) - group.begin());
  }

  // The rows that are left over from equal shards take a rooted collective of their own.
  void exchange_shards(const Collective& collective, const Tensor& tensor, cudaStream_t stream) const {
    const Group& group = groups_[collective.group];
    ncclComm_t members = communicator_of(collective);
    const int last = static_cast<int>(group.size()) - 1;
    const int64_t rows = tensor.rows / (last + 1);
    const int64_t member = index_in(group, rank_);
    const Tensor own = tensor.row_range(Range{member, member + 1}.scaled(rows));
    const Tensor rest = tensor.row_range({rows * (last + 1), tensor.rows});
    const ncclDataType_t type = type_of(tensor);
    const bool gathers = collective.kind == Kind::AllGather;
    const char* action = gathers ? "an all-gather" : "a reduce-scatter";
    if (own.size() > 0) {
      check_nccl(gathers ? ncclAllGather(own.data, tensor.data, own.size(), type, members, stream)
                         : ncclReduceScatter(tensor.data, own.data, own.size(), type, ncclSum, members, stream),
                 action);
    }
    if (rest.size() > 0) {
      check_nccl(gathers ? ncclBroadcast(rest.data, rest.data, rest.size(), type, last, members, stream)
                         : ncclReduce(rest.data, rest.data, rest.size(), type, ncclSum, last, members, stream),
                 action);
    }
  }

  void enqueue(const Collective& collective, const Tensor& tensor, cudaStream_t stream) const {
    ncclComm_t members = communicator_of(collective);
    const int peer = collective.peer > rank_ ? 1 : 0;
    const ncclDataType_t type = type_of(tensor);
    const size_t count = tensor.size();
    switch (collective.kind) {
      case Kind::Send:
        return check_nccl(ncclSend(tensor.data, count, type, peer, members, stream), "a send");
      case Kind::Receive:
        return check_nccl(ncclRecv(tensor.data, count, type, peer, members, stream), "a receive");
      case Kind::AllReduce:
        return check_nccl(ncclAllReduce(tensor.data, tensor.data, count, type, ncclSum, members, stream),
                          "an all-reduce");
      case Kind::AllGather:
      case Kind::ReduceScatter:
        return exchange_shards(collective, tensor, stream);
      case Kind::AllToAll:
        return ensure(false, "an all-to-all is posted as parts");
    }
  }

  // A broken link leaves its kernel waiting for ever, and the main thread stuck in whichever call finds the queue full.
  // Only another thread can notice, and all that it can safely do is end the process, which ends the job. Asking a
  // blocking communicator for its error only reads it.
  void watch(const std::stop_token& stop) const {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any pause;
    while (!pause.wait_for(lock, stop, std::chrono::milliseconds(500), [&] { return stop.stop_requested(); })) {
      for (const auto& [line, communicator] : communicators_) {
        ncclResult_t status = ncclSuccess;
        ncclCommGetAsyncError(communicator.get(), &status);
        if (status == ncclSuccess || status == ncclInProgress) continue;
        std::fprintf(
            stderr,
            "cinch: error: on rank %d: an NCCL collective among %zu ranks failed: %s (NCCL_DEBUG=WARN shows more)\n",
            rank_, members_of(line).size(), ncclGetErrorString(status));
        std::_Exit(kExitFailure);
      }
    }
  }

  device::cuda::CudaBackend& backend_;
  std::vector<Group> groups_;
  int rank_;
  std::map<Line, device::cuda::Owned<ncclComm_t>> communicators_;
  std::vector<device::cuda::OwnedStream> streams_;
  std::map<Ticket, Event> events_;
  std::vector<Event> spare_events_;
  Ticket last_ticket_ = 0;
  std::jthread watchdog_;
};

}  // namespace

int version() {
  int number = 0;
  check_nccl(ncclGetVersion(&number), "asking for its version");
  return number;
}

std::unique_ptr<Communicator> make_communicator(device::cuda::CudaBackend& backend, World& world,
                                                const std::vector<Group>& groups, const std::vector<Collective>& uses) {
  return std::make_unique<NcclCommunicator>(backend, world, groups, uses);
}

}  // namespace cinch::distributed::nccl
