#include "distributed/monitor/channel.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <sys/random.h>

#include <boost/asio/read_until.hpp>
#include <cstring>

#include "core/error.h"

namespace cinch::distributed {

namespace asio = boost::asio;
using ErrorCode = boost::system::error_code;

// A line that waited for the last one's acknowledgement could be lost with the process that sent it.
Channel::Channel(Tcp::socket socket) : socket_(std::move(socket)) {
  ErrorCode ignored;
  socket_.set_option(Tcp::no_delay(true), ignored);
  socket_.non_blocking(true, ignored);
}

void Channel::listen() {
  asio::async_read_until(socket_, asio::dynamic_buffer(input_, kLongestLine), '\n',
                         [self = shared_from_this()](const ErrorCode& error, size_t length) {
                           if (!self->socket_.is_open()) return;
                           if (error) {
                             self->close();
                             if (self->on_end) self->on_end();
                             return;
                           }
                           const std::string line = self->input_.substr(0, length - 1);
                           self->input_.erase(0, length);
                           // A copy, since a handler may replace itself.
                           std::function(self->on_line)(line);
                           if (self->socket_.is_open()) self->listen();
                         });
}

void Channel::send(const std::string& line) {
  ErrorCode ignored;  // The reading side reports a broken connection.
  socket_.send(asio::buffer(line.substr(0, kLongestLine - 1) + "\n"), 0, ignored);
}

void Channel::close() {
  ErrorCode ignored;
  socket_.close(ignored);
}

std::vector<std::string> outward_addresses() {
  std::vector<std::string> addresses;
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return addresses;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    const bool usable = (entry->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) == IFF_RUNNING;
    if (!usable || entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != AF_INET) continue;
    const uint32_t address = reinterpret_cast<const sockaddr_in*>(entry->ifa_addr)->sin_addr.s_addr;
    addresses.push_back(asio::ip::address_v4(ntohl(address)).to_string());
  }
  freeifaddrs(list);
  return addresses;
}

std::string draw_secret() {
  std::array<uint64_t, 2> bits{};
  if (getentropy(bits.data(), sizeof bits) != 0)
    throw RunError("cannot draw the job's secret: {}", std::strerror(errno));
  return fmt::format("{:016x}{:016x}", bits[0], bits[1]);
}

bool same_secret(const std::string& a, const std::string& b) {
  size_t difference = a.size() ^ b.size();
  for (size_t i = 0; i < std::min(a.size(), b.size()); ++i) difference |= static_cast<unsigned char>(a[i] ^ b[i]);
  return difference == 0;
}

}  // namespace cinch::distributed
