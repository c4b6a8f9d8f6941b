#include "distributed/mpi/communicator.h"

#include <sched.h>

#include <algorithm>
#include <climits>
#include <deque>
#include <map>
#include <utility>

#include "device/cpu/kernels.h"

// Open MPI's nonblocking reductions go through one root, in buffers of their own of twice the size. So members send
// their shards straight to one another, in chunks.
namespace cinch::distributed::mpi {
namespace {

using device::Tensor;
using Kind = Collective::Kind;

// A term is added while it is still in the cache, and few need a buffer at a time.
constexpr int64_t kChunkValues = 1 << 18;
constexpr size_t kTermsInFlight = 32;
// Smaller all-reduces are bound by latency, and left to the library.
constexpr int64_t kLeastScatteredValues = 1 << 14;

// Messages of one tag are received in the order of posting.
enum Tag { kPlain, kTerm, kSum };

// MPI has no bf16, so those travel as their bits.
MPI_Datatype type_of(const Tensor& tensor) { return tensor.dtype == device::DType::BF16 ? MPI_UINT16_T : MPI_FLOAT; }

std::vector<Tensor> chunks_of(const Tensor& tensor) {
  const Tensor flat = Tensor::packed(tensor.data, 1, tensor.size(), tensor.dtype);
  std::vector<Tensor> chunks;
  for (int64_t first = 0; first < flat.cols; first += kChunkValues) {
    chunks.push_back(flat.col_range({first, std::min(flat.cols, first + kChunkValues)}));
  }
  return chunks;
}

struct Request {
  MPI_Request handle = MPI_REQUEST_NULL;
  int expected = -1;  // The size of a receive.
  MPI_Datatype type = MPI_FLOAT;

  // It also drives the library's progress on all others.
  bool is_done() {
    int done = 0;
    MPI_Status status{};
    MPI_Test(&handle, &done, &status);
    if (done == 0 || expected < 0) return done != 0;
    int received = 0;
    MPI_Get_count(&status, type, &received);
    ensure(received == expected, "a send and its receive agree in size");
    return true;
  }
};

// What a ticket waits for.
struct Pending {
  std::deque<Request> requests;
  int64_t terms = 0;             // That are yet to be added.
  std::optional<Tensor> summed;  // An all-reduce's, until its all-gather starts.

  bool is_quiet() {
    while (!requests.empty() && requests.front().is_done()) requests.pop_front();
    return requests.empty() && terms == 0;
  }
};

// A chunk that another member adds to this one's shard.
struct Term {
  Pending* pending = nullptr;
  int member = 0;
  Tensor sum;
  std::vector<std::byte> buffer;
  Request request;
};

// The messages among one group of ranks.
class Channel {
 public:
  Channel(MPI_Comm members, bool strict) : members_(members), strict_(strict) {
    MPI_Comm_rank(members, &member_);
    MPI_Comm_size(members, &size_);
  }
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel() { MPI_Comm_free(&members_); }

  Request transfer(bool outgoing, int peer, const Tensor& tensor, Tag tag = kPlain) const {
    ensure(tensor.is_packed() && tensor.size() <= INT_MAX, "a message is packed and holds under 2^31 values");
    const int count = static_cast<int>(tensor.size());
    Request request{.expected = outgoing ? -1 : count, .type = type_of(tensor)};
    if (outgoing) {
      (strict_ ? MPI_Issend : MPI_Isend)(tensor.data, count, request.type, peer, tag, members_, &request.handle);
    } else {
      MPI_Irecv(tensor.data, count, request.type, peer, tag, members_, &request.handle);
    }
    return request;
  }

  // A strict collective begins only once all members stand at it.
  void meet() const {
    MPI_Request request = MPI_REQUEST_NULL;
    if (strict_) MPI_Ibarrier(members_, &request);
    finish(request);
  }

  void post(Kind kind, const Tensor& tensor, Pending& pending) {
    ensure(tensor.is_packed(), "a message is packed");
    if (kind == Kind::AllGather) return all_gather(tensor, kPlain, pending);
    if (kind == Kind::ReduceScatter) return reduce_scatter(tensor, pending);
    if (tensor.dtype == device::DType::F32 && tensor.size() < kLeastScatteredValues) {
      MPI_Iallreduce(MPI_IN_PLACE, tensor.data, static_cast<int>(tensor.size()), MPI_FLOAT, MPI_SUM, members_,
                     &pending.requests.emplace_back().handle);
      return;
    }
    pending.summed = Tensor::packed(tensor.data, tensor.size(), 1, tensor.dtype);
    all_reduces_.push_back(&pending);
    reduce_scatter(*pending.summed, pending);
  }

  // Terms are added in a fixed order, whenever they arrive, so that a run repeats.
  void advance() {
    for (receive_terms(); !terms_.empty() && terms_.front().request.is_done(); receive_terms()) {
      Term& term = terms_.front();
      device::cpu::scaled_copy(term.sum, buffered(term), 1, true);
      --term.pending->terms;
      spare_buffers_.push_back(std::move(term.buffer));
      terms_.pop_front();
      --receiving_;
    }
    for (; !all_reduces_.empty() && all_reduces_.front()->is_quiet(); all_reduces_.pop_front()) {
      Pending& pending = *all_reduces_.front();
      all_gather(*std::exchange(pending.summed, std::nullopt), kSum, pending);
    }
  }

 private:
  std::vector<Tensor> shard_of(const Tensor& tensor, int member) const {
    return chunks_of(tensor.row_range(member_rows(tensor.rows, size_, member)));
  }
  static Tensor buffered(Term& term) { return Tensor::packed(term.buffer.data(), 1, term.sum.cols, term.sum.dtype); }

  // Each member starts with another peer, so that no link is shared.
  void all_gather(const Tensor& tensor, Tag tag, Pending& pending) const {
    for (int distance = 1; distance < size_; ++distance) {
      const int from = (member_ + size_ - distance) % size_;
      for (const Tensor& chunk : shard_of(tensor, from)) pending.requests.push_back(transfer(false, from, chunk, tag));
      for (const Tensor& chunk : shard_of(tensor, member_))
        pending.requests.push_back(transfer(true, (member_ + distance) % size_, chunk, tag));
    }
  }

  void reduce_scatter(const Tensor& tensor, Pending& pending) {
    for (int distance = 1; distance < size_; ++distance) {
      const int to = (member_ + distance) % size_;
      for (const Tensor& chunk : shard_of(tensor, to)) pending.requests.push_back(transfer(true, to, chunk, kTerm));
      for (const Tensor& chunk : shard_of(tensor, member_)) {
        terms_.push_back({&pending, (member_ + size_ - distance) % size_, chunk});
        ++pending.terms;
      }
    }
    receive_terms();
  }

  void receive_terms() {
    for (; receiving_ < std::min(kTermsInFlight, terms_.size()); ++receiving_) {
      Term& term = terms_[receiving_];
      if (!spare_buffers_.empty()) {
        term.buffer = std::move(spare_buffers_.back());
        spare_buffers_.pop_back();
      }
      term.buffer.resize(std::max<size_t>(term.buffer.size(), term.sum.bytes()));
      term.request = transfer(false, term.member, buffered(term), kTerm);
    }
  }

  MPI_Comm members_;
  bool strict_;
  int member_ = 0;
  int size_ = 1;
  std::deque<Term> terms_;
  size_t receiving_ = 0;  // Of the first of those.
  std::vector<std::vector<std::byte>> spare_buffers_;
  std::deque<Pending*> all_reduces_;  // Whose all-gathers have yet to start.
};

class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(MPI_Comm world, const std::vector<Group>& groups, bool strict) : strict_(strict) {
    int rank = 0;
    MPI_Comm_rank(world, &rank);
    MPI_Comm communicator = MPI_COMM_NULL;
    MPI_Comm_dup(world, &communicator);
    channels_.try_emplace(-1, communicator, strict);
    MPI_Group everyone = MPI_GROUP_NULL;
    MPI_Comm_group(world, &everyone);
    for (int index = 0; index < std::ssize(groups); ++index) {
      if (!std::ranges::binary_search(groups[index], rank)) continue;
      MPI_Group members = MPI_GROUP_NULL;
      MPI_Group_incl(everyone, static_cast<int>(groups[index].size()), groups[index].data(), &members);
      MPI_Comm_create_group(world, members, index % 32767, &communicator);
      MPI_Group_free(&members);
      channels_.try_emplace(index, communicator, strict);
    }
    MPI_Group_free(&everyone);
  }

  Ticket reserve(const Collective& receive, Tensor tensor) override {
    return strict_ ? 0 : post(receive, tensor, std::nullopt);
  }

  Ticket post(const Collective& collective, Tensor tensor, std::optional<Ticket> reserved) override {
    if (reserved && !strict_) return *reserved;
    Pending& pending = pending_[++last_ticket_];
    Channel& channel = channels_.at(collective.group);
    if (collective.group < 0) {
      pending.requests.push_back(channel.transfer(collective.kind == Kind::Send, collective.peer, tensor));
    } else {
      channel.meet();
      channel.post(collective.kind, tensor, pending);
    }
    if (strict_) complete(pending);
    return last_ticket_;
  }

  // Receives go first, so that no part has to be buffered.
  Ticket post_all_to_all(int group, std::span<const AllToAllPart> parts) override {
    Pending& pending = pending_[++last_ticket_];
    const Channel& channel = channels_.at(group);
    channel.meet();
    for (const bool outgoing : {false, true}) {
      for (const AllToAllPart& part : parts) {
        if (part.outgoing == outgoing) pending.requests.push_back(channel.transfer(outgoing, part.peer, part.tensor));
      }
    }
    if (strict_) complete(pending);
    return last_ticket_;
  }

  void wait(Ticket ticket) override {
    complete(pending_.at(ticket));
    pending_.erase(ticket);
  }

  void poll() override {
    for (auto& [ticket, pending] : pending_) {
      if (!pending.is_quiet()) break;
    }
    advance();
  }

 private:
  void advance() {
    for (auto& [group, channel] : channels_) channel.advance();
  }

  void complete(Pending& pending) {
    for (advance(); !pending.is_quiet() || pending.summed; advance()) sched_yield();
  }

  bool strict_;
  std::map<int, Channel> channels_;  // By group, and at -1 for transfers.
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
