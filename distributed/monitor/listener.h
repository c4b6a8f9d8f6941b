#pragma once

#include <list>
#include <optional>

#include "distributed/monitor/channel.h"

// How ranks find rank 0, and show each other that they belong to the job.
namespace cinch::distributed {

// What rank 0 tells the others, through MPI.
struct Invitation {
  uint16_t port = 0;
  std::string password, answer;
  std::vector<std::string> addresses;

  std::string text() const;
  static Invitation from_text(const std::string& text);
};

// Lets in those who know the password, and drops all others without a word.
class Listener {
 public:
  using Admit = std::function<void(int rank, std::shared_ptr<Channel>)>;

  // Throws if it cannot listen.
  Listener(boost::asio::io_context& context, bool loopback_only, int ranks, Admit admit);

  const Invitation& invitation() const { return invitation_; }
  void close();

 private:
  void accept();
  void vet(const std::shared_ptr<Channel>& stranger);

  Tcp::acceptor acceptor_;
  int ranks_;
  Admit admit_;
  Invitation invitation_;
  std::list<std::shared_ptr<Channel>> strangers_;
};

// Tries each address for a short while, running `context` meanwhile. Null if none gives the right answer.
std::shared_ptr<Channel> knock(boost::asio::io_context& context, const Invitation& invitation, int rank);

}  // namespace cinch::distributed
