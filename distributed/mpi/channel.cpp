#include "distributed/mpi/channel.h"

#include <algorithm>
#include <climits>
#include <utility>

#include "device/cpu/kernels.h"
#include "distributed/mpi/communicator.h"

namespace cinch::distributed::mpi {
namespace {

using device::Tensor;

// A term is added while it is still in the cache.
constexpr int64_t kChunkValues = 1 << 17;
// A library interleaves all the messages that it has, so that the first would end with the last. All members queue
// theirs in one order, in which the earliest is always under way at both ends.
constexpr int64_t kBytesInFlight = 1 << 21;
// Smaller all-reduces are bound by latency, and left to the library.
constexpr int64_t kLeastScatteredValues = 1 << 14;

// MPI has no bf16, so those travel as their bits.
MPI_Datatype type_of(const Tensor& tensor) { return tensor.dtype == device::DType::BF16 ? MPI_UINT16_T : MPI_FLOAT; }

}  // namespace

bool Request::is_done() {
  int done = 0;
  MPI_Status status{};
  MPI_Test(&handle, &done, &status);
  if (done == 0 || expected < 0) return done != 0;
  int received = 0;
  MPI_Get_count(&status, type, &received);
  ensure(received == expected, "a send and its receive agree in size");
  return true;
}

bool Pending::is_quiet() {
  while (!requests.empty() && requests.front().is_done()) requests.pop_front();
  return requests.empty() && chunks == 0;
}

Channel::Channel(MPI_Comm members, bool strict) : members_(members), strict_(strict) {
  MPI_Comm_rank(members, &member_);
  MPI_Comm_size(members, &size_);
}

Request Channel::transfer(bool outgoing, int peer, const Tensor& tensor, int tag) const {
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

void Channel::meet() const {
  MPI_Request request = MPI_REQUEST_NULL;
  if (strict_) MPI_Ibarrier(members_, &request);
  finish(request);
}

void Channel::post(Collective::Kind kind, const Tensor& tensor, Pending& pending) {
  ensure(tensor.is_packed(), "a message is packed");
  if (kind != Collective::Kind::AllReduce) {
    enqueue(tensor, kind == Collective::Kind::AllGather ? kShard : kTerm, pending);
  } else if (tensor.dtype == device::DType::F32 && tensor.size() < kLeastScatteredValues) {
    MPI_Iallreduce(MPI_IN_PLACE, tensor.data, static_cast<int>(tensor.size()), MPI_FLOAT, MPI_SUM, members_,
                   &pending.requests.emplace_back().handle);
  } else {
    pending.summed = Tensor::packed(tensor.data, tensor.size(), 1, tensor.dtype);
    all_reduces_.push_back(&pending);
    enqueue(*pending.summed, kTerm, pending);
  }
  advance();
}

// Each member starts with another peer, so that no link is shared.
void Channel::enqueue(const Tensor& tensor, Tag tag, Pending& pending) {
  for (int distance = 1; distance < size_; ++distance) {
    for (const bool outgoing : {false, true}) {
      const int peer = (member_ + (outgoing ? distance : size_ - distance)) % size_;
      const Tensor shard =
          tensor.row_range(member_rows(tensor.rows, size_, outgoing == (tag == kTerm) ? peer : member_));
      const Tensor flat = Tensor::packed(shard.data, 1, shard.size(), shard.dtype);
      for (int64_t first = 0; first < flat.cols; first += kChunkValues, ++pending.chunks) {
        queues_.at(tag)
            .at(outgoing ? 1 : 0)
            .chunks.push_back({&pending, peer, flat.col_range({first, std::min(flat.cols, first + kChunkValues)})});
      }
    }
  }
}

// Terms are added in a fixed order, whenever they arrive, so that a run repeats.
void Channel::advance(Tag tag, bool outgoing) {
  Queue& queue = queues_.at(tag).at(outgoing ? 1 : 0);
  const bool adds = tag == kTerm && !outgoing;
  const auto message = [&](Chunk& chunk) {
    return adds ? Tensor::packed(chunk.buffer.data(), 1, chunk.values.cols, chunk.values.dtype) : chunk.values;
  };
  for (; !queue.chunks.empty(); queue.chunks.pop_front(), --queue.started) {
    for (; queue.started < queue.chunks.size() && queue.started_bytes < kBytesInFlight; ++queue.started) {
      Chunk& next = queue.chunks[queue.started];
      if (adds && !spare_buffers_.empty()) {
        next.buffer = std::move(spare_buffers_.back());
        spare_buffers_.pop_back();
      }
      if (adds) next.buffer.resize(std::max<size_t>(next.buffer.size(), next.values.bytes()));
      next.request = transfer(outgoing, next.member, message(next), tag);
      queue.started_bytes += next.values.bytes();
    }
    Chunk& first = queue.chunks.front();
    if (!first.request.is_done()) return;
    if (adds) {
      device::cpu::scaled_copy(first.values, message(first), 1, true);
      spare_buffers_.push_back(std::move(first.buffer));
    }
    queue.started_bytes -= first.values.bytes();
    --first.pending->chunks;
  }
}

void Channel::advance() {
  for (const Tag tag : {kTerm, kShard, kSum}) {
    for (const bool outgoing : {false, true}) advance(tag, outgoing);
  }
  for (; !all_reduces_.empty() && all_reduces_.front()->is_quiet(); all_reduces_.pop_front()) {
    Pending& pending = *all_reduces_.front();
    enqueue(*std::exchange(pending.summed, std::nullopt), kSum, pending);
  }
}

}  // namespace cinch::distributed::mpi
