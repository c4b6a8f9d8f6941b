#include "tools/chat/python.h"

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>

#include "core/error.h"

namespace cinch::tools::chat {

Python::Python(std::string_view program) {
  const char* named = std::getenv("CINCH_PYTHON");
  name_ = named != nullptr && *named != '\0' ? named : "python3";
  // A socket, since writing to a pipe whose reader has ended would end this process too.
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw RunError("cannot start {}: {}", name_, std::strerror(errno));
  }
  socket_ = io::Descriptor(ends[0]);
  const io::Descriptor childs(ends[1]);

  // Python would import modules from the working directory, which may be a model's folder.
  std::string text = fmt::format("import sys; sys.path = [path for path in sys.path if path]\n{}", program);
  std::string flag = "-c";
  const std::array<char*, 4> arguments{name_.data(), flag.data(), text.data(), nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, childs, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, childs, STDOUT_FILENO);
  const int error = posix_spawnp(&process_, name_.c_str(), &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    throw InputError(
        "cannot start {}: {}. Chat templates need Python 3.9 with Jinja2; install those, or name the interpreter in "
        "CINCH_PYTHON",
        name_, std::strerror(error));
  }
}

Python::~Python() {
  kill(process_, SIGKILL);
  while (waitpid(process_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

std::string Python::ask(std::string_view request) {
  while (!request.empty()) {
    const ssize_t sent = send(socket_, request.data(), request.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return "";
    if (sent > 0) request.remove_prefix(sent);
  }
  std::string line;
  std::array<char, 1 << 16> block{};
  while (!line.ends_with('\n')) {
    const ssize_t received = recv(socket_, block.data(), block.size(), 0);
    if (received == 0 || (received < 0 && errno != EINTR)) return "";
    if (received > 0) line.append(block.data(), received);
  }
  return line;
}

}  // namespace cinch::tools::chat
