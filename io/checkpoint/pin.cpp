#include "io/checkpoint/pin.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <memory>

#include "io/checkpoint/checkpoint.h"
#include "io/run/run_directory.h"

namespace cinch::io {
namespace {

// O_NONBLOCK keeps a named pipe from holding up the open.
int open_manifest(const fs::path& checkpoint, int access) {
  return open((checkpoint / kManifestName).c_str(), access | O_CLOEXEC | O_NONBLOCK);
}

}  // namespace

Pin::Pin(fs::path checkpoint) : folder_(std::move(checkpoint)), lock_(open_manifest(folder_, O_RDONLY)) {
  if (lock_ >= 0) flock(lock_, LOCK_SH);
}

Pin::~Pin() {
  if (lock_ >= 0) close(lock_);
}

Pin pin_checkpoint(const fs::path& run_or_checkpoint) {
  for (;;) {
    Pin pin(find_checkpoint(run_or_checkpoint));
    if (is_present(pin.folder())) return pin;
  }
}

bool unless_pinned(const fs::path& checkpoint, const std::function<void()>& action) {
  // NFS gives an exclusive lock only to a writer.
  int lock = open_manifest(checkpoint, O_RDWR);
  if (lock < 0) lock = open_manifest(checkpoint, O_RDONLY);
  const std::unique_ptr<int, void (*)(int*)> closer(&lock, [](int* descriptor) { close(*descriptor); });
  // Any other failure is that of a file system without locks.
  if (flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return false;
  action();
  return true;
}

}  // namespace cinch::io
