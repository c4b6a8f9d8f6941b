#include "distributed/monitor/listener.h"

#include <sys/resource.h>

#include <optional>
#include <sstream>

namespace cinch::distributed {

namespace asio = boost::asio;
using ErrorCode = boost::system::error_code;

Listener::Listener(asio::io_context& context, bool loopback_only, int ranks, Admit admit)
    : acceptor_(context, {loopback_only ? asio::ip::address_v4::loopback() : asio::ip::address_v4::any(), 0}),
      ranks_(ranks),
      admit_(std::move(admit)),
      endpoint_{acceptor_.local_endpoint().port(), draw_secret(), draw_secret(),
                loopback_only ? std::vector<std::string>{"127.0.0.1"} : outward_addresses()} {
  // The usual soft limit is too low for a socket to each of a thousand ranks.
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = std::min<rlim_t>(files.rlim_max, files.rlim_cur + 2 * static_cast<rlim_t>(ranks));
    setrlimit(RLIMIT_NOFILE, &files);
  }
  accept();
}

void Listener::close() {
  ErrorCode ignored;
  acceptor_.close(ignored);
  for (const std::shared_ptr<Channel>& connection : std::exchange(unauthenticated_, {})) connection->close();
}

void Listener::accept() {
  acceptor_.async_accept([this](const ErrorCode& error, Tcp::socket socket) {
    if (!acceptor_.is_open()) return;
    if (!error) authenticate(std::make_shared<Channel>(std::move(socket)));
    accept();
  });
}

// Connections that stay silent cannot use up the sockets: the oldest makes room.
void Listener::authenticate(const std::shared_ptr<Channel>& connection) {
  if (std::ssize(unauthenticated_) >= ranks_ + 64) {
    unauthenticated_.front()->close();
    unauthenticated_.pop_front();
  }
  connection->on_line = [this,
                         place = unauthenticated_.insert(unauthenticated_.end(), connection)](const std::string& line) {
    std::string password;
    int rank = 0;
    std::istringstream(line) >> password >> rank;
    const std::shared_ptr<Channel> channel = *place;
    unauthenticated_.erase(place);
    channel->on_line = [](const std::string& /*line*/) {};
    if (!same_secret(password, endpoint_.password) || rank < 1 || rank >= ranks_) return channel->close();
    channel->send(endpoint_.answer);
    admit_(rank, channel);
  };
  connection->listen();
}

std::shared_ptr<Channel> connect_to(asio::io_context& context, const Endpoint& endpoint, int rank) {
  constexpr auto kConnectTimeout = std::chrono::seconds(5);
  for (const std::string& address : endpoint.addresses) {
    Tcp::socket socket(context);
    std::shared_ptr<Channel> channel;
    std::optional<bool> admitted;
    socket.async_connect({asio::ip::make_address(address), endpoint.port}, [&](const ErrorCode& error) {
      if (error || admitted) {
        admitted = false;
        return;
      }
      channel = std::make_shared<Channel>(std::move(socket));
      channel->on_line = [&](const std::string& line) { admitted = same_secret(line, endpoint.answer); };
      channel->on_end = [&] { admitted = false; };
      channel->send(endpoint.password + " " + std::to_string(rank));
      channel->listen();
    });
    const auto deadline = std::chrono::steady_clock::now() + kConnectTimeout;
    context.restart();
    while (!admitted && context.run_one_until(deadline) > 0) {
    }
    if (admitted == true) return channel;
    // The handlers refer to this round's variables, so they must all have run.
    admitted = false;
    ErrorCode ignored;
    channel ? channel->close() : void(socket.close(ignored));
    context.restart();
    context.poll();
  }
  return nullptr;
}

}  // namespace cinch::distributed
