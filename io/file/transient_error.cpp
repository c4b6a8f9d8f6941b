#include "io/file/transient_error.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

namespace cinch::io {
namespace {

bool is_denied(int cause) { return cause == EACCES || cause == EPERM; }

}  // namespace

TransientIoError::TransientIoError(int cause, const std::string& message)
    : Error(is_denied(cause) ? kExitBadInput : kExitFailure, message) {}

bool is_transient(int cause) {
  // EIO may be a bad block, but is also how a soft NFS mount reports a time-out.
  constexpr std::array kCauses{EIO,         EREMOTEIO,    ESTALE,    ETIMEDOUT,    ENOTCONN, ESHUTDOWN,
                               ECONNRESET,  ECONNABORTED, EHOSTDOWN, EHOSTUNREACH, ENETDOWN, ENETUNREACH,
                               EKEYEXPIRED, EAGAIN,       EINTR,     ENOMEM,       EMFILE,   ENFILE};
  return is_denied(cause) || std::ranges::find(kCauses, cause) != kCauses.end();
}

void fail_to_read(const char* action, const std::filesystem::path& path, int cause) {
  const std::string message = fmt::format("cannot {} {}: {}", action, path.string(), std::strerror(cause));
  if (is_transient(cause)) throw TransientIoError(cause, message);
  throw InputError("{}", message);
}

}  // namespace cinch::io
