#pragma once

#include <utility>  // Asio 1.74 uses std::exchange without it.
// clang-format off
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
// clang-format on
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace cinch::distributed {

using Tcp = boost::asio::ip::tcp;

// Short lines of text over a socket. A line that is too long ends the connection.
class Channel : public std::enable_shared_from_this<Channel> {
 public:
  static constexpr size_t kLongestLine = 4096;

  explicit Channel(Tcp::socket socket);

  std::function<void(const std::string&)> on_line;
  std::function<void()> on_end;  // Not after close().

  void listen();
  // Never blocks: it drops the line if the peer has stopped reading for so long that the socket's buffer is full.
  void send(const std::string& line);
  void close();

 private:
  Tcp::socket socket_;
  std::string input_;
};

// The IPv4 addresses of this machine that another might reach.
std::vector<std::string> outward_addresses();

// 128 random bits, in hexadecimal.
std::string draw_secret();
// In a time that does not depend on where they differ.
bool same_secret(const std::string& a, const std::string& b);

}  // namespace cinch::distributed
