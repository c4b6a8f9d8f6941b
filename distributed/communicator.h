#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "device/tensor.h"

namespace cinch::distributed {

// Ranks in ascending order.
using Group = std::vector<int>;

// What to do with a packed tensor. Collectives work in place.
struct Collective {
  enum class Kind {
    Send,           // To `peer`.
    Receive,        // From `peer`.
    AllReduce,      // Every member gets the sum.
    AllGather,      // Each member brings its member_rows(), and gets all.
    ReduceScatter,  // Each member gets the sum of its member_rows(). Its other rows are then undefined.
    AllToAll,       // Of parts, whose sizes are known only when it is posted.
  };

  Kind kind = Kind::Send;
  int peer = -1;               // A rank of the world.
  int group = -1;              // An index into the groups that the communicator was made with.
  bool in_background = false;  // It runs beside many ops, and should not hold up the collectives among those.
};

using device::AllToAllPart;

// Moves device tensors between ranks, under NCCL's rules. Messages have no tags: between two ranks, and within a group,
// they pair up in the order of posting and must agree in size. A send may not finish until its receive is posted.
class Communicator {
 public:
  using Ticket = int64_t;

  virtual ~Communicator() = default;

  // Starts a collective after the ops issued so far. The tensor belongs to it until wait(), which every ticket needs.
  virtual Ticket post(const Collective& collective, device::Tensor tensor, std::optional<Ticket> reserved) = 0;
  // Gives a receive its tensor ahead of post(), which takes the result. It may then overlap the ops between the two.
  // Receives from one peer are reserved in the order of posting.
  virtual Ticket reserve(const Collective& /*receive*/, device::Tensor /*tensor*/) { return 0; }
  // All members post it, also with no parts. Those between two members pair up in order.
  virtual Ticket post_all_to_all(int group, std::span<const AllToAllPart> parts) = 0;
  // Holds back the ops issued from now on. On a GPU the host itself does not wait.
  virtual void wait(Ticket ticket) = 0;
  // Lets posted collectives advance. Call it between ops.
  virtual void poll() = 0;
};

}  // namespace cinch::distributed
