#pragma once

#include <list>
#include <tuple>

#include "distributed/monitor/channel.h"

// How ranks find rank 0, and show each other that they belong to the job.
namespace cinch::distributed {

// What rank 0 tells the others, through MPI. It has no addresses if rank 0 does not listen.
struct Endpoint {
  uint16_t port = 0;
  std::string password, answer;
  std::vector<std::string> addresses;

  auto fields() { return std::tie(port, password, answer, addresses); }
};

// Admits connections that send the password, and closes all others with no reply.
class Listener {
 public:
  using Admit = std::function<void(int rank, std::shared_ptr<Channel>)>;

  // Throws if it cannot listen.
  Listener(boost::asio::io_context& context, bool loopback_only, int ranks, Admit admit);

  const Endpoint& endpoint() const { return endpoint_; }
  void close();

 private:
  void accept();
  void authenticate(const std::shared_ptr<Channel>& connection);

  Tcp::acceptor acceptor_;
  int ranks_;
  Admit admit_;
  Endpoint endpoint_;
  std::list<std::shared_ptr<Channel>> unauthenticated_;
};

// Tries each address for a short while, running `context` meanwhile. Null if none gives the right answer.
std::shared_ptr<Channel> connect_to(boost::asio::io_context& context, const Endpoint& endpoint, int rank);

}  // namespace cinch::distributed
