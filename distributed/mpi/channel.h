#pragma once

#include <mpi.h>

#include <array>
#include <deque>
#include <optional>
#include <vector>

#include "distributed/communicator.h"

namespace cinch::distributed::mpi {

struct Request {
  MPI_Request handle = MPI_REQUEST_NULL;
  int expected = -1;  // The size of a receive.
  MPI_Datatype type = MPI_FLOAT;

  // It also drives the library's progress on all others.
  bool is_done();
};

// What a ticket waits for.
struct Pending {
  std::deque<Request> requests;
  int64_t chunks = 0;                    // That are still in a channel's queues.
  std::optional<device::Tensor> summed;  // An all-reduce's, until its all-gather starts.

  bool is_quiet();
};

// The messages among one group of ranks. Open MPI's nonblocking reductions go through one root, in buffers of their own
// of twice the size. So members send their shards straight to one another, in chunks.
class Channel {
 public:
  // It takes over `members`.
  Channel(MPI_Comm members, bool strict);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel() { MPI_Comm_free(&members_); }

  Request transfer(bool outgoing, int peer, const device::Tensor& tensor, int tag = kPlain) const;
  // A strict collective begins only once all members stand at it.
  void meet() const;
  void post(Collective::Kind kind, const device::Tensor& tensor, Pending& pending);
  void advance();

 private:
  // Messages of one tag are received in the order of posting.
  enum Tag { kTerm, kShard, kSum, kPlain };

  struct Chunk {
    Pending* pending = nullptr;
    int member = 0;
    device::Tensor values;
    std::vector<std::byte> buffer;  // For a term that is to be added to them.
    Request request;
  };
  struct Queue {
    std::deque<Chunk> chunks;
    size_t started = 0;  // Of the first of those.
    int64_t started_bytes = 0;
  };

  void enqueue(const device::Tensor& tensor, Tag tag, Pending& pending);
  void advance(Tag tag, bool outgoing);

  MPI_Comm members_;
  bool strict_;
  int member_ = 0;
  int size_ = 1;
  std::array<std::array<Queue, 2>, kPlain> queues_;  // Per tag: incoming and outgoing.
  std::vector<std::vector<std::byte>> spare_buffers_;
  std::deque<Pending*> all_reduces_;  // Whose all-gathers have yet to start.
};

}  // namespace cinch::distributed::mpi
