#include "io/file/draft.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>

#include "core/error.h"

namespace cinch::io::corpus {
namespace {

constexpr size_t kBufferBytes = 1 << 18;

std::array<std::atomic<const char*>, 16> open_drafts;

// False if no entry is `from`.
bool replace_entry(const char* from, const char* to) {
  for (std::atomic<const char*>& entry : open_drafts) {
    const char* expected = from;
    if (entry.compare_exchange_strong(expected, to)) return true;
  }
  return false;
}

}  // namespace

Draft::Draft(const fs::path& path)
    : path_(path),
      draft_(path.string() + ".cinch.partial"),
      lock_(open(draft_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
  if (lock_ < 0) throw InputError("cannot create {}: {}; choose another --output", path.string(), std::strerror(errno));
  try {
    // Any other failure is a file system without locks.
    if (flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      throw InputError("another process is writing {}; wait for it, or choose another --output", path.string());
    }
    file_.emplace(draft_);
    ensure(replace_entry(nullptr, draft_.c_str()), "only a few drafts are open");
  } catch (...) {
    close(lock_);
    throw;
  }
}

Draft::~Draft() {
  if (replace_entry(draft_.c_str(), nullptr)) unlink(draft_.c_str());
  close(lock_);
}

void Draft::write(std::string_view bytes) {
  buffer_ += bytes;
  if (buffer_.size() >= kBufferBytes) flush();
}

const fs::path& Draft::flush() {
  file_->write(buffer_);
  buffer_.clear();
  return draft_;
}

void Draft::sync() {
  flush();
  file_->sync();
}

void Draft::commit() {
  rename_durably(draft_, path_);
  replace_entry(draft_.c_str(), nullptr);
}

void remove_drafts() {
  for (const std::atomic<const char*>& entry : open_drafts) {
    if (const char* name = entry.load()) unlink(name);
  }
}

}  // namespace cinch::io::corpus
