#include "tests/emulator/transfers.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <span>

#include "tests/emulator/contract.h"
#include "tests/emulator/messages.h"

namespace cinch::emulator {
namespace {

// Messages pair up in order within one channel of one communicator.
enum Channel { kJoining, kPairs, kCollectives, kLeaving, kChannels };

int tag_of(int id, Channel channel) { return id * kChannels + channel; }

template <typename T>
std::vector<char> pack(const T& head, const void* tail = nullptr, size_t tail_bytes = 0) {
  std::vector<char> bytes(sizeof(T) + tail_bytes);
  std::memcpy(bytes.data(), &head, sizeof(T));
  std::copy_n(static_cast<const char*>(tail), tail_bytes, bytes.data() + sizeof(T));
  return bytes;
}

template <typename T>
T head_of(const Message& message) {
  T head;
  std::memcpy(&head, message.bytes.data(), sizeof(T));
  return head;
}

bool is_pair(const Call& call) { return call.kind == Kind::kSend || call.kind == Kind::kRecv; }

std::string describe(const Call& call) {
  constexpr std::array kNames{"ncclSend",      "ncclRecv",      "ncclAllReduce",    "ncclReduce",
                              "ncclBroadcast", "ncclAllGather", "ncclReduceScatter"};
  const bool is_rooted = call.kind == Kind::kReduce || call.kind == Kind::kBroadcast;
  const std::string other =
      is_pair(call) || is_rooted ? fmt::format(", {} {}", is_rooted ? "root" : "peer", call.peer) : "";
  return fmt::format("{}({} {}{})", kNames[static_cast<int>(call.kind)], call.count,
                     call.type == Element::kF32 ? "f32" : "bf16", other);
}

// In a collective every rank writes to every rank, so that none can finish before all have begun.
std::vector<int> other_ends(const Transfer& transfer) {
  if (is_pair(transfer.call)) return {static_cast<int>(transfer.call.peer)};
  std::vector<int> ranks(transfer.communicator->world_ranks.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

// Sums in the order of the ranks, rounding at every addition.
void deliver(const Transfer& transfer, std::span<const Message> messages) {
  const Call& call = transfer.call;
  const Call expected = is_pair(call) ? Call{Kind::kSend, call.type, call.count, transfer.communicator->rank} : call;
  const int64_t shard_bytes = call.kind == Kind::kAllGather ? call.bytes() : 0;
  bool first = true;
  for (const Message& message : messages) {
    if (const auto theirs = head_of<Call>(message); theirs != expected) {
      violation("mismatch: {} on rank {} meets {} on rank {}", describe(call), world_rank(), describe(theirs),
                message.peer);
    }
    if (message.bytes.size() == sizeof(Call)) continue;
    const char* data = message.bytes.data() + sizeof(Call);
    if (std::exchange(first, false) || call.kind == Kind::kAllGather) {
      std::memcpy(static_cast<char*>(transfer.destination) + (&message - messages.data()) * shard_bytes, data,
                  call.bytes());
      continue;
    }
    for (int64_t i = 0; i < call.count; ++i) {
      store(call.type, transfer.destination, i, load(call.type, transfer.destination, i) + load(call.type, data, i));
    }
  }
}

}  // namespace

Communicator join(int id, int maker, int size, int rank) {
  using Member = std::array<int, 2>;  // Its rank, and the size that it expects.
  const int tag = tag_of(id, kJoining);
  const std::string what = "ncclCommInitRank";
  Communicator communicator{id, rank, std::vector<int>(size, kAnyRank)};
  std::vector<int>& ranks = communicator.world_ranks;
  if (world_rank() != maker) {
    std::vector<Message> reply{{maker, tag}};
    exchange({{maker, tag, pack(Member{rank, size})}}, reply, what);
    std::memcpy(ranks.data(), reply[0].bytes.data() + sizeof(int), size * sizeof(int));
    return communicator;
  }
  ranks[rank] = maker;
  std::vector<Message> members(size - 1, {kAnyRank, tag});
  exchange({}, members, what);
  for (const Message& member : members) {
    const auto [their_rank, their_size] = head_of<Member>(member);
    require(their_size == size && ranks[their_rank] == kAnyRank, "{}: members differ in size or share a rank", what);
    ranks[their_rank] = member.peer;
  }
  for (Message& member : members) member.bytes = pack(size, ranks.data(), size * sizeof(int));
  std::vector<Message> none;
  exchange(members, none, what);
  return communicator;
}

void leave(const Communicator& communicator) {
  std::vector<Message> farewells;
  for (const int rank : communicator.world_ranks) farewells.push_back({rank, tag_of(communicator.id, kLeaving)});
  std::vector<Message> answers = farewells;
  exchange(farewells, answers, "ncclCommDestroy");
}

bool Transfer::gives(int rank) const {
  return call.kind == Kind::kBroadcast ? rank == call.peer : call.kind != Kind::kRecv;
}

bool Transfer::takes(int rank) const {
  return call.kind == Kind::kReduce ? rank == call.peer : call.kind != Kind::kSend;
}

void run_group(const std::vector<Transfer>& group) {
  std::vector<Message> sends;
  std::vector<Message> receives;
  std::string what;
  for (const Transfer& transfer : group) {
    const Call& call = transfer.call;
    const Communicator& communicator = *transfer.communicator;
    const int tag = tag_of(communicator.id, is_pair(call) ? kPairs : kCollectives);
    for (const int rank : other_ends(transfer)) {
      const int peer = communicator.world_ranks[rank];
      const bool with_data = is_pair(call) || (transfer.gives(communicator.rank) && transfer.takes(rank));
      const char* source =
          static_cast<const char*>(transfer.source) + (call.kind == Kind::kReduceScatter ? rank * call.bytes() : 0);
      if (call.kind != Kind::kRecv) sends.push_back({peer, tag, pack(call, source, with_data ? call.bytes() : 0)});
      if (call.kind != Kind::kSend) receives.push_back({peer, tag});
    }
    what += (what.empty() ? "" : ", ") + describe(call);
  }
  exchange(sends, receives, what);
  std::span<const Message> rest = receives;
  for (const Transfer& transfer : group) {
    if (transfer.call.kind == Kind::kSend) continue;
    const size_t count = other_ends(transfer).size();
    deliver(transfer, rest.first(count));
    rest = rest.subspan(count);
  }
}

}  // namespace cinch::emulator
