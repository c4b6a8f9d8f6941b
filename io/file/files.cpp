#include "io/file/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <optional>

#include "core/error.h"
#include "io/file/transient_error.h"

namespace cinch::io {
namespace {

std::function<void()>& progress_listener() {
  thread_local std::function<void()> listener;
  return listener;
}

[[noreturn]] void fail(const char* action, const fs::path& path, int cause) {
  throw RunError("cannot {} {}: {}", action, path.string(), std::strerror(cause));
}

// O_NONBLOCK keeps a named pipe from holding up the open.
Descriptor open_to_read(const fs::path& path, struct stat& status) {
  FileProgress::report();
  Descriptor file(path, O_RDONLY | O_NONBLOCK);
  if (file < 0) fail_to_read("open", path, errno);
  if (fstat(file, &status) != 0) fail_to_read("read", path, errno);
  return file;
}

// Follows links. Nothing if there is no such file, or cannot be one of that name.
std::optional<struct stat> look_at(const fs::path& path) {
  FileProgress::report();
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

FileProgress::FileProgress(std::function<void()> notify)
    : outer_(std::exchange(progress_listener(), std::move(notify))) {}

FileProgress::~FileProgress() { progress_listener() = std::move(outer_); }

void FileProgress::report() {
  if (progress_listener()) progress_listener()();
}

Descriptor::Descriptor(const fs::path& path, int flags) : number_(open(path.c_str(), flags | O_CLOEXEC, 0666)) {}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  std::swap(number_, other.number_);
  return *this;
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

Descriptor::Lock Descriptor::try_lock() const {
  if (flock(number_, LOCK_EX | LOCK_NB) == 0) return Lock::Taken;
  return errno == EWOULDBLOCK ? Lock::Busy : Lock::Unsupported;
}

// Some file systems cannot sync a folder, and say so with EINVAL.
bool Descriptor::sync() const { return fsync(number_) == 0 || errno == EINVAL; }

MappedFile::MappedFile(const fs::path& path) {
  struct stat status {};
  const Descriptor file = open_to_read(path, status);
  if (S_ISDIR(status.st_mode)) throw InputError("{} is a folder; name a file", path.string());
  if (!S_ISREG(status.st_mode)) {
    throw InputError("{} is a pipe or a device; save its content to a file and name that", path.string());
  }
  void* pages = status.st_size > 0 ? mmap(nullptr, status.st_size, PROT_READ, MAP_SHARED, file, 0) : nullptr;
  if (pages == MAP_FAILED) fail_to_read("map", path, errno);
  bytes_ = {static_cast<const char*>(pages), static_cast<size_t>(status.st_size)};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

void MappedFile::release_pages() const {
  if (!bytes_.empty()) madvise(const_cast<char*>(bytes_.data()), bytes_.size(), MADV_DONTNEED);
}

InputFile::InputFile(fs::path path, int64_t bytes) : path_(std::move(path)) {
  struct stat status {};
  descriptor_ = open_to_read(path_, status);
  if (status.st_size != bytes) throw InputError("{} changed its size while it was in use", path_.string());
}

void InputFile::read(int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    FileProgress::report();
    const ssize_t count = pread(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to_read("read", path_, errno);
    if (count == 0) throw InputError("{} was cut short while it was in use", path_.string());
    bytes = bytes.subspan(count);
    offset += count;
  }
}

OutputFile::OutputFile(fs::path path, int64_t keep_bytes)
    : path_(std::move(path)), descriptor_(path_, O_WRONLY | O_CREAT | O_APPEND) {
  if (descriptor_ < 0) fail("create", path_, errno);
  if (ftruncate(descriptor_, keep_bytes) != 0) fail("truncate", path_, errno);
}

void OutputFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail("write", path_, errno);
    if (written > 0) bytes.remove_prefix(written);
  }
}

void OutputFile::sync() {
  if (!descriptor_.sync()) fail("write", path_, errno);
}

void sync_path(const fs::path& path) {
  const Descriptor file(path, O_RDONLY);
  if (file < 0) fail("open", path, errno);
  if (!file.sync()) fail("write", path, errno);
}

void rename_durably(const fs::path& from, const fs::path& to) {
  if (rename(from.c_str(), to.c_str()) != 0) fail("create", to, errno);
  sync_path(fs::absolute(to).parent_path());
}

void create_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directory(folder, error);
  if (error) fail("create", folder, error.value());
}

void remove_folder(const fs::path& folder) {
  std::error_code error;
  fs::remove_all(folder, error);
  if (error) fail("remove", folder, error.value());
}

std::error_code create_durably(const fs::path& folder) {
  const std::vector<fs::path> created = absent_folders(folder);
  std::error_code error;
  fs::create_directories(folder, error);
  for (const fs::path& path : created) {
    if (!error && is_reachable(path.parent_path())) sync_path(path.parent_path());
  }
  if (!error && access(folder.c_str(), W_OK) != 0) error = {errno, std::generic_category()};
  return error;
}

std::vector<fs::path> absent_folders(const fs::path& folder) {
  std::vector<fs::path> absent;
  for (fs::path path = fs::absolute(folder); path.has_relative_path() && !is_present(path); path = path.parent_path()) {
    absent.push_back(path);
  }
  return absent;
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
    FileProgress::report();
    paths.push_back(entry->path());
  }
  if (error && error != std::errc::no_such_file_or_directory) fail_to_read("list", folder, error.value());
  return paths;
}

bool is_reachable(const fs::path& path) { return access(path.c_str(), R_OK) == 0; }

}  // namespace cinch::io
