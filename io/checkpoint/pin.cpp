#include "io/checkpoint/pin.h"

#include <fcntl.h>
#include <sys/file.h>

#include "io/checkpoint/checkpoint.h"
#include "io/run/run_directory.h"

namespace cinch::io {
namespace {

// O_NONBLOCK keeps a named pipe from holding up the open.
Descriptor open_manifest(const fs::path& checkpoint, int access) {
  return {checkpoint / kManifestName, access | O_NONBLOCK};
}

}  // namespace

Pin::Pin(fs::path checkpoint) : folder_(std::move(checkpoint)), lock_(open_manifest(folder_, O_RDONLY)) {
  if (lock_ >= 0) flock(lock_, LOCK_SH);
}

Pin pin_checkpoint(const fs::path& run_or_checkpoint) {
  for (;;) {
    Pin pin(find_checkpoint(run_or_checkpoint));
    if (is_present(pin.folder())) return pin;
  }
}

bool unless_pinned(const fs::path& checkpoint, const std::function<void()>& action) {
  // NFS gives an exclusive lock only to a writer.
  Descriptor lock = open_manifest(checkpoint, O_RDWR);
  if (lock < 0) lock = open_manifest(checkpoint, O_RDONLY);
  if (lock.try_lock() == Descriptor::Lock::Busy) return false;
  action();
  return true;
}

}  // namespace cinch::io
