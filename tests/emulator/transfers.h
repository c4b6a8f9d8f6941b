#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <vector>

#include "tests/emulator/elements.h"

// What NCCL's operations do once their streams get to them.
namespace cinch::emulator {

struct Communicator {
  int id = 0;  // Unique in the world.
  int rank = 0;
  std::vector<int> world_ranks;
  int64_t max_channels = INT64_MAX;
  const void* stream = nullptr;  // That of its first call.
  std::set<int> links;           // The peers that it has connected, and -1 for its collectives.
  int64_t buffer_bytes = 0;
};

// Blocks until all have joined. `maker` is the world rank of the process that drew the id.
Communicator join(int id, int maker, int size, int rank);
// Blocks until all have left.
void leave(const Communicator& communicator);

enum class Kind : int64_t { kSend, kRecv, kAllReduce, kReduce, kBroadcast, kAllGather, kReduceScatter };

// It travels ahead of the data, for the other end to compare with its own.
struct Call {
  Kind kind;
  Element type;
  int64_t count;  // Of one rank's shard, where there are shards.
  int64_t peer;   // Or the root. Zero if there is none.

  bool operator==(const Call&) const = default;
  int64_t bytes() const { return count * size_of(type); }
};

struct Transfer {
  Call call;
  std::shared_ptr<Communicator> communicator;
  const void* source;
  void* destination;

  // Whether that rank gives data, and whether it is given data.
  bool gives(int rank) const;
  bool takes(int rank) const;
};

// Blocks until the other ends have met every transfer.
void run_group(const std::vector<Transfer>& group);

}  // namespace cinch::emulator
