#include "tests/emulator/messages.h"

#include <mpi.h>
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <list>
#include <set>

#include "tests/emulator/contract.h"

namespace cinch::emulator {
namespace {

constexpr int kFirstTag = 1 << 16;  // Clear of the tags that the program itself may use in the world.

int ask_world(int (*query)(MPI_Comm, int*), int answer_without_mpi) {
  int started = 0;
  int answer = answer_without_mpi;
  MPI_Initialized(&started);
  if (started != 0) query(MPI_COMM_WORLD, &answer);
  return answer;
}

// Starts those receives whose messages have come. Probing first lets a message of the wrong size arrive whole.
void match(std::list<Message*>& unmatched, std::vector<MPI_Request>& requests) {
  std::set<std::pair<int, int>> silent;  // What comes meanwhile on these belongs to an earlier receive.
  unmatched.remove_if([&](Message* receive) {
    if (silent.contains({receive->peer, receive->tag})) return false;
    int found = 0;
    MPI_Message message = MPI_MESSAGE_NULL;
    MPI_Status status;
    MPI_Improbe(receive->peer == kAnyRank ? MPI_ANY_SOURCE : receive->peer, kFirstTag + receive->tag, MPI_COMM_WORLD,
                &found, &message, &status);
    if (found == 0) {
      silent.emplace(receive->peer, receive->tag);
      return false;
    }
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    receive->peer = status.MPI_SOURCE;
    receive->bytes.resize(bytes);
    MPI_Imrecv(receive->bytes.data(), bytes, MPI_BYTE, &message, &requests.emplace_back());
    return true;
  });
}

}  // namespace

int world_rank() { return ask_world(MPI_Comm_rank, 0); }

int world_size() { return ask_world(MPI_Comm_size, 1); }

void exchange(const std::vector<Message>& sends, std::vector<Message>& receives, const std::string& what) {
  const int self = world_rank();
  std::list<Message*> unmatched;
  for (Message& receive : receives) unmatched.push_back(&receive);
  std::vector<MPI_Request> requests;
  for (const Message& send : sends) {
    if (send.peer != self) {
      require(std::in_range<int>(send.bytes.size()), "messages of 2 GiB are not emulated");
      MPI_Issend(send.bytes.data(), send.bytes.size(), MPI_BYTE, send.peer, kFirstTag + send.tag, MPI_COMM_WORLD,
                 &requests.emplace_back());
      continue;
    }
    const auto pairs_up = [&](const Message* receive) { return receive->peer == self && receive->tag == send.tag; };
    const auto receive = std::find_if(unmatched.begin(), unmatched.end(), pairs_up);
    require(receive != unmatched.end(), "deadlock: a send to oneself has no receive in its group");
    (*receive)->bytes = send.bytes;
    unmatched.erase(receive);
  }
  for (const Message* receive : unmatched) {
    require(receive->peer != self, "deadlock: a receive from oneself has no send in its group");
  }
  if (requests.empty() && unmatched.empty()) return;

  const std::chrono::seconds patience(setting("CINCH_EMULATED_TIMEOUT", 60));
  const auto deadline = std::chrono::steady_clock::now() + patience;
  for (;;) {
    match(unmatched, requests);
    int done = 0;
    MPI_Testall(requests.size(), requests.data(), &done, MPI_STATUSES_IGNORE);
    if (done != 0 && unmatched.empty()) return;
    require(std::chrono::steady_clock::now() < deadline, "deadlock: rank {} has waited {} s in {}", self,
            patience.count(), what);
    sched_yield();
  }
}

}  // namespace cinch::emulator
