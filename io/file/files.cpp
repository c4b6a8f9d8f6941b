#include "io/file/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <optional>

#include "core/error.h"
#include "io/file/transient_error.h"

namespace cinch::io {
namespace {

[[noreturn]] void fail(const char* action, const fs::path& path, int cause) {
  throw RunError("cannot {} {}: {}", action, path.string(), std::strerror(cause));
}

// Some file systems cannot sync a folder, and say so with EINVAL.
bool synced(int descriptor) { return fsync(descriptor) == 0 || errno == EINVAL; }

// Follows links. Nothing if there is no such file, or cannot be one of that name.
std::optional<struct stat> look_at(const fs::path& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) == 0) return status;
  if (errno == ENOTDIR || errno == ENAMETOOLONG) return std::nullopt;
  if (errno != ENOENT) fail_to_read("read", path, errno);
  // A broken link gives the same errno, whether it is the last part of the path or an earlier one.
  std::error_code not_a_link;
  const fs::path target = fs::read_symlink(path, not_a_link);
  if (!not_a_link) {
    throw InputError("{} is a link to {}, which does not exist; restore that, or remove the link", path.string(),
                     target.string());
  }
  if (path.has_relative_path()) look_at(path.parent_path());
  return std::nullopt;
}

}  // namespace

MappedFile::MappedFile(const fs::path& path) {
  // O_NONBLOCK keeps a named pipe from holding up the open.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) fail_to_read("open", path, errno);
  struct stat status {};
  const bool is_known = fstat(descriptor, &status) == 0;
  const bool regular = is_known && S_ISREG(status.st_mode);
  void* pages =
      regular && status.st_size > 0 ? mmap(nullptr, status.st_size, PROT_READ, MAP_SHARED, descriptor, 0) : nullptr;
  const int cause = errno;
  close(descriptor);
  if (!is_known) fail_to_read("read", path, cause);
  if (S_ISDIR(status.st_mode)) throw InputError("{} is a folder; name a file", path.string());
  if (!regular) throw InputError("{} is a pipe or a device; save its content to a file and name that", path.string());
  if (pages == MAP_FAILED) fail_to_read("map", path, cause);
  bytes_ = {static_cast<const char*>(pages), static_cast<size_t>(status.st_size)};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

void MappedFile::release_pages() const {
  if (!bytes_.empty()) madvise(const_cast<char*>(bytes_.data()), bytes_.size(), MADV_DONTNEED);
}

OutputFile::OutputFile(fs::path path, int64_t keep_bytes)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail("create", path_, errno);
  if (ftruncate(descriptor_, keep_bytes) != 0) {
    const int cause = errno;
    close(descriptor_);
    fail("truncate", path_, cause);
  }
}

OutputFile::~OutputFile() { close(descriptor_); }

void OutputFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail("write", path_, errno);
    if (written > 0) bytes.remove_prefix(written);
  }
}

void OutputFile::sync() {
  if (!synced(descriptor_)) fail("write", path_, errno);
}

AtomicFile::AtomicFile(const fs::path& path) : path_(path), draft_(path.string() + ".cinch.partial"), file_(draft_) {}

AtomicFile::~AtomicFile() {
  if (!draft_.empty()) unlink(draft_.c_str());
}

void AtomicFile::commit() {
  file_.sync();
  rename_durably(draft_, path_);
  draft_.clear();
}

void write_atomically(const fs::path& path, std::string_view bytes) {
  AtomicFile file(path);
  file.write(bytes);
  file.commit();
}

void sync_path(const fs::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) fail("open", path, errno);
  const bool done = synced(descriptor);
  const int cause = errno;
  close(descriptor);
  if (!done) fail("write", path, cause);
}

void rename_durably(const fs::path& from, const fs::path& to) {
  if (rename(from.c_str(), to.c_str()) != 0) fail("create", to, errno);
  sync_path(fs::absolute(to).parent_path());
}

bool is_present(const fs::path& path) { return look_at(path).has_value(); }

bool is_folder(const fs::path& path) {
  const std::optional<struct stat> status = look_at(path);
  return status && S_ISDIR(status->st_mode);
}

bool is_same_file(const fs::path& one, const fs::path& other) {
  const std::optional<struct stat> first = look_at(one);
  const std::optional<struct stat> second = look_at(other);
  return first && second && first->st_dev == second->st_dev && first->st_ino == second->st_ino;
}

std::vector<fs::path> list_folder(const fs::path& folder) {
  std::vector<fs::path> paths;
  if (!is_folder(folder)) return paths;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    paths.push_back(entry->path());
  }
  if (error && error != std::errc::no_such_file_or_directory) fail_to_read("list", folder, error.value());
  return paths;
}

bool is_reachable(const fs::path& path) { return access(path.c_str(), R_OK) == 0; }

}  // namespace cinch::io
