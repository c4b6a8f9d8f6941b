#include "distributed/mpi/communicator.h"

#include <omp.h>
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <map>
#include <mutex>
#include <thread>

#include "distributed/mpi/channel.h"

namespace cinch::distributed::mpi {
namespace {

using device::Tensor;
using Kind = Collective::Kind;

constexpr std::chrono::microseconds kProgressInterval(1000);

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
    int threads = MPI_THREAD_SINGLE;
    MPI_Query_thread(&threads);
    if (threads >= MPI_THREAD_SERIALIZED)
      progress_ = std::jthread([this](const std::stop_token& stop) { make_progress(stop); });
  }

  Ticket reserve(const Collective& receive, Tensor tensor) override {
    return strict_ ? 0 : post(receive, tensor, std::nullopt);
  }

  Ticket post(const Collective& collective, Tensor tensor, std::optional<Ticket> reserved) override {
    if (reserved && !strict_) return *reserved;
    const std::scoped_lock lock(mutex_);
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
    const std::scoped_lock lock(mutex_);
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
    const std::scoped_lock lock(mutex_);
    complete(pending_.at(ticket));
    pending_.erase(ticket);
  }

  void poll() override {
    const std::scoped_lock lock(mutex_);
    if (advance()) has_work_.notify_one();
  }

 private:
  // Whether anything is left.
  bool advance() {
    if (failure_) std::rethrow_exception(failure_);
    for (auto& [group, channel] : channels_) channel.advance();
    return std::ranges::any_of(pending_, [](auto& entry) { return !entry.second.is_quiet(); });
  }

  void complete(Pending& pending) {
    for (advance(); !pending.is_quiet() || pending.summed; advance()) sched_yield();
  }

  // MPI moves messages only within its calls, and one op can outlast all that a socket buffers. Between programs
  // nothing is pending, so this keeps out of the way of the world's calls.
  void make_progress(const std::stop_token& stop) {
    omp_set_num_threads(1);
    std::unique_lock lock(mutex_);
    try {
      while (has_work_.wait(lock, stop, [&] { return !pending_.empty() && advance(); }) && !stop.stop_requested()) {
        lock.unlock();
        std::this_thread::sleep_for(kProgressInterval);
        lock.lock();
      }
    } catch (...) {
      failure_ = std::current_exception();
    }
  }

  bool strict_;
  std::map<int, Channel> channels_;  // By group, and at -1 for transfers.
  std::map<Ticket, Pending> pending_;
  Ticket last_ticket_ = 0;
  std::mutex mutex_;
  std::condition_variable_any has_work_;
  std::exception_ptr failure_;
  std::jthread progress_;  // Last, so that it ends first.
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
