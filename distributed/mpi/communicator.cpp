#include "distributed/mpi/communicator.h"

#include <sched.h>

#include <algorithm>
#include <climits>
#include <map>

#include "device/cpu/kernels.h"

namespace cinch::distributed::mpi {
namespace {

using Kind = Collective::Kind;

// MPI has no bf16, so those travel as their bits.
MPI_Datatype type_of(const device::Tensor& tensor) {
  return tensor.dtype == device::DType::BF16 ? MPI_UINT16_T : MPI_FLOAT;
}

// Each addition is rounded, as in NCCL.
void add_bf16(void* terms, void* sums, int* count, MPI_Datatype* /*type*/) {
  const auto values = [&](void* data) {
    return device::Tensor::packed(static_cast<std::byte*>(data), 1, *count, device::DType::BF16);
  };
  device::cpu::scaled_copy(values(sums), values(terms), 1, true);
}

class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(MPI_Comm world, std::vector<Group> groups, bool strict)
      : groups_(std::move(groups)), strict_(strict) {
    MPI_Comm_dup(world, &pairs_);
    MPI_Comm_rank(world, &rank_);
    MPI_Op_create(add_bf16, 1, &bf16_sum_);
    MPI_Group everyone = MPI_GROUP_NULL;
    MPI_Comm_group(world, &everyone);
    for (const Group& group : groups_) {
      MPI_Comm& communicator = communicators_.emplace_back(MPI_COMM_NULL);
      if (!std::ranges::binary_search(group, rank_)) continue;
      MPI_Group members = MPI_GROUP_NULL;
      MPI_Group_incl(everyone, static_cast<int>(group.size()), group.data(), &members);
      MPI_Comm_create_group(world, members, static_cast<int>(communicators_.size() % 32767), &communicator);
      MPI_Group_free(&members);
    }
    MPI_Group_free(&everyone);
  }

  ~MpiCommunicator() override {
    for (MPI_Comm& communicator : communicators_) {
      if (communicator != MPI_COMM_NULL) MPI_Comm_free(&communicator);
    }
    MPI_Comm_free(&pairs_);
    MPI_Op_free(&bf16_sum_);
  }

  Ticket post(const Collective& collective, device::Tensor tensor, std::optional<Ticket> /*mark*/) override {
    check_message(tensor);
    Pending& pending = pending_[++last_ticket_];
    if (collective.group < 0) {
      post_transfer(collective.kind == Kind::Send, collective.peer, pairs_, tensor, pending);
    } else {
      post_collective(collective, tensor, pending);
    }
    if (strict_) complete(pending);
    return last_ticket_;
  }

  // Receives go first, so that no part has to be buffered.
  Ticket post_all_to_all(int group, std::span<const AllToAllPart> parts) override {
    Pending& pending = pending_[++last_ticket_];
    if (strict_) barrier(communicators_.at(group));
    for (const bool outgoing : {false, true}) {
      for (const AllToAllPart& part : parts) {
        check_message(part.tensor);
        if (part.outgoing == outgoing)
          post_transfer(outgoing, part.peer, communicators_.at(group), part.tensor, pending);
      }
    }
    if (strict_) complete(pending);
    return last_ticket_;
  }

  void wait(Ticket ticket) override {
    complete(pending_.at(ticket));
    pending_.erase(ticket);
  }

  // One test drives the library's progress on all requests, so the first that is unfinished is enough.
  void poll() override {
    for (auto& [ticket, pending] : pending_) {
      for (Request& request : pending.requests) {
        int done = 0;
        MPI_Request_get_status(request.handle, &done, MPI_STATUS_IGNORE);
        if (done == 0) return;
      }
    }
  }

 private:
  struct Request {
    MPI_Request handle = MPI_REQUEST_NULL;
    int expected = -1;  // The size of a receive.
    MPI_Datatype type = MPI_FLOAT;
  };

  struct Pending {
    std::vector<Request> requests;
    std::vector<int> counts, starts;  // MPI reads these until an all-gather ends.
  };

  static void check_message(const device::Tensor& tensor) {
    ensure(tensor.is_packed() && tensor.size() <= INT_MAX, "a message is packed and holds under 2^31 values");
  }

  static void barrier(MPI_Comm members) {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Ibarrier(members, &request);
    finish(request);
  }

  static void complete(Pending& pending) {
    for (Request& request : pending.requests) {
      const MPI_Status status = finish(request.handle);
      if (request.expected < 0) continue;
      int received = 0;
      MPI_Get_count(&status, request.type, &received);
      ensure(received == request.expected, "a send and its receive agree in size");
    }
    pending.requests.clear();
  }

  void post_transfer(bool outgoing, int peer, MPI_Comm among, const device::Tensor& tensor, Pending& pending) const {
    const int count = static_cast<int>(tensor.size());
    Request& request = pending.requests.emplace_back();
    if (outgoing) {
      (strict_ ? MPI_Issend : MPI_Isend)(tensor.data, count, type_of(tensor), peer, 0, among, &request.handle);
    } else {
      request.expected = count;
      request.type = type_of(tensor);
      MPI_Irecv(tensor.data, count, type_of(tensor), peer, 0, among, &request.handle);
    }
  }

  void post_collective(const Collective& collective, const device::Tensor& tensor, Pending& pending) const {
    const Group& group = groups_.at(collective.group);
    MPI_Comm members = communicators_.at(collective.group);
    const int count = static_cast<int>(tensor.size());
    const int root = static_cast<int>(std::ranges::lower_bound(group, collective.peer) - group.begin());
    MPI_Datatype type = type_of(tensor);
    MPI_Op sum = type == MPI_FLOAT ? MPI_SUM : bf16_sum_;
    if (strict_) barrier(members);
    MPI_Request* request = &pending.requests.emplace_back().handle;
    if (collective.kind == Kind::AllReduce) {
      MPI_Iallreduce(MPI_IN_PLACE, tensor.data, count, type, sum, members, request);
    } else if (collective.kind == Kind::Reduce) {
      const bool at_root = collective.peer == rank_;
      MPI_Ireduce(at_root ? MPI_IN_PLACE : tensor.data, at_root ? tensor.data : nullptr, count, type, sum, root,
                  members, request);
    } else if (collective.kind == Kind::Broadcast) {
      MPI_Ibcast(tensor.data, count, type, root, members, request);
    } else {
      for (int64_t member = 0; member < std::ssize(group); ++member) {
        const Range values = shard(tensor.rows, std::ssize(group), member).scaled(tensor.cols);
        pending.counts.push_back(static_cast<int>(values.size()));
        pending.starts.push_back(static_cast<int>(values.begin));
      }
      MPI_Iallgatherv(MPI_IN_PLACE, 0, type, tensor.data, pending.counts.data(), pending.starts.data(), type, members,
                      request);
    }
  }

  std::vector<Group> groups_;
  bool strict_;
  int rank_ = 0;
  MPI_Comm pairs_ = MPI_COMM_NULL;
  MPI_Op bf16_sum_ = MPI_OP_NULL;
  std::vector<MPI_Comm> communicators_;
  std::map<Ticket, Pending> pending_;
  Ticket last_ticket_ = 0;
};

}  // namespace

MPI_Status finish(MPI_Request& request) {
  MPI_Status status{};
  for (int done = 0;; sched_yield()) {
    MPI_Test(&request, &done, &status);
    if (done != 0) return status;
  }
}

std::unique_ptr<Communicator> make_communicator(MPI_Comm world, const std::vector<Group>& groups, bool strict) {
  return std::make_unique<MpiCommunicator>(world, groups, strict);
}

}  // namespace cinch::distributed::mpi
