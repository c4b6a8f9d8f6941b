#include "io/file/input_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "core/error.h"
#include "io/file/transient_error.h"

namespace cinch::io {

InputFile::InputFile(fs::path path, int64_t bytes)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) fail_to_read("open", path_, errno);
  struct stat status {};
  const int cause = fstat(descriptor_, &status) == 0 ? 0 : errno;
  if (cause == 0 && status.st_size == bytes) return;
  close(descriptor_);
  if (cause != 0) fail_to_read("read", path_, cause);
  throw InputError("{} changed its size while it was in use", path_.string());
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::read(int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pread(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to_read("read", path_, errno);
    if (count == 0) throw InputError("{} was cut short while it was in use", path_.string());
    bytes = bytes.subspan(count);
    offset += count;
  }
}

}  // namespace cinch::io
