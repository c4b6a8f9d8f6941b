#pragma once

#include <string>
#include <vector>

// Unbuffered messages between the ranks of MPI's world.
namespace cinch::emulator {

inline constexpr int kAnyRank = -1;

struct Message {
  int peer = 0;
  int tag = 0;
  std::vector<char> bytes;
};

// Zero and one without MPI.
int world_rank();
int world_size();

// Advances all messages independently, until each has met its other end. Those with one peer and tag pair up in order.
// Fills in the bytes and the actual peer of each receive. `what` names the wait in the report of a deadlock, which
// comes after CINCH_EMULATED_TIMEOUT seconds. Messages to oneself need no MPI.
void exchange(const std::vector<Message>& sends, std::vector<Message>& receives, const std::string& what);

}  // namespace cinch::emulator
