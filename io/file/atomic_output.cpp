#include "io/file/atomic_output.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>

#include "core/error.h"
#include "core/text.h"
#include "io/file/lock.h"

namespace cinch::io {
namespace {

constexpr size_t kOutputBufferBytes = 1 << 18;
constexpr const char* kMarkName = ".cinch-draft";

// The names of the files that are not committed.
std::array<std::atomic<const char*>, 16> partial_files;

// False if no entry is `from`.
bool replace_entry(const char* from, const char* to) {
  return std::ranges::any_of(partial_files, [=](std::atomic<const char*>& entry) {
    const char* expected = from;
    return entry.compare_exchange_strong(expected, to);
  });
}

Descriptor lock_output(const fs::path& partial, const fs::path& path) {
  Descriptor lock(partial, O_RDWR | O_CREAT);
  if (lock < 0) throw InputError("cannot create {}: {}; choose another --output", path.string(), std::strerror(errno));
  if (lock.try_lock() == Descriptor::Lock::Busy) {
    throw InputError("another process is writing {}; wait for it, or choose another --output", path.string());
  }
  return lock;
}

// The path without links or a final slash, since it is to be renamed onto.
fs::path vacant(const fs::path& given) {
  if (given.empty()) throw InputError("the output's name is empty; name a new folder");
  const fs::path path = (given / "").parent_path();
  check_parent(path);
  std::error_code error;
  if (is_present(path) && !is_folder(path)) throw InputError("{} is a file; name a new folder", path.string());
  if (is_present(path) && !fs::is_empty(path, error)) {
    throw InputError("{} is not empty; name a new folder, or remove this one", path.string());
  }
  if (is_same_file(path, ".")) throw InputError("{} is the working directory; name a new folder in it", path.string());
  fs::path real = fs::weakly_canonical(fs::absolute(path), error);
  if (error) throw InputError("cannot write to {}: {}; name another folder", path.string(), error.message());
  return real;
}

// Makes `partial`, or takes over that of a process that has died, and returns its mark.
Descriptor mark_as_ours(const fs::path& partial, const fs::path& path) {
  std::error_code error;
  fs::create_directory(partial, error);
  if (error) throw InputError("cannot create {}: {}; name another folder", partial.string(), error.message());
  if (!is_present(partial / kMarkName) && !fs::is_empty(partial, error)) {
    throw InputError("{} is in the way, and is not cinch's; move it, or name another folder", partial.string());
  }
  Descriptor mark(partial / kMarkName, O_RDWR | O_CREAT);
  if (mark < 0) throw InputError("cannot write to {}: {}; name another folder", partial.string(), std::strerror(errno));
  if (mark.try_lock() == Descriptor::Lock::Busy) {
    throw InputError("another process is writing {}; wait for it, or name another folder", path.string());
  }
  return mark;
}

}  // namespace

AtomicFile::AtomicFile(const fs::path& path, Writers writers, int64_t keep_bytes)
    : path_(path),
      partial_(partial_of(path.string() + (writers == Writers::Many ? "." + random_token() : ""))),
      lock_(writers == Writers::First ? lock_output(partial_, path) : Descriptor()),
      file_(partial_, keep_bytes) {
  ensure(replace_entry(nullptr, partial_.c_str()), "only a few atomic files are open");
}

AtomicFile::~AtomicFile() {
  if (replace_entry(partial_.c_str(), nullptr)) unlink(partial_.c_str());
}

void AtomicFile::write(std::string_view bytes) {
  if (buffer_.size() + bytes.size() > kOutputBufferBytes) flush();
  if (bytes.size() > kOutputBufferBytes) return file_.write(bytes);
  buffer_ += bytes;
}

const fs::path& AtomicFile::flush() {
  file_.write(buffer_);
  buffer_.clear();
  return partial_;
}

void AtomicFile::sync() {
  flush();
  file_.sync();
}

void AtomicFile::commit() {
  sync();
  rename_durably(partial_, path_);
  keep();
}

void AtomicFile::keep() { replace_entry(partial_.c_str(), nullptr); }

void write_atomically(const fs::path& path, std::string_view bytes, Writers writers) {
  AtomicFile file(path, writers);
  file.write(bytes);
  file.commit();
}

void remove_partial_files() {
  for (const std::atomic<const char*>& entry : partial_files) {
    if (const char* name = entry.load()) unlink(name);
  }
}

AtomicFolder::AtomicFolder(const fs::path& path, Place place)
    : path_(place == Place::InRun ? path : vacant(path)),
      partial_(place == Place::InRun ? partial_in_run(path_) : fs::path(path_.string() + ".partial")) {
  if (place == Place::InRun) {
    remove_folder(partial_);
    create_folder(partial_);
    return;
  }
  mark_ = mark_as_ours(partial_, path);
  for (const fs::path& entry : list_folder(partial_)) {
    if (entry.filename() != kMarkName) remove_folder(entry);
  }
}

AtomicFolder::~AtomicFolder() {
  if (mark_ < 0) return;
  mark_ = Descriptor();  // First, as NFS keeps a file that is open.
  std::error_code ignored;
  fs::remove_all(is_committed_ ? path_ / kMarkName : partial_, ignored);
}

void AtomicFolder::commit() {
  sync_path(partial_);
  rename_durably(partial_, path_);
  is_committed_ = true;
}

void AtomicFolder::commit_entries(std::span<const char* const> names) {
  for (const char* name : names) {
    if (is_present(partial_ / name)) rename_durably(partial_ / name, partial_.parent_path() / name);
  }
}

fs::path partial_in_run(const fs::path& folder) {
  return folder.parent_path() / (std::string(kPartialPrefix) + folder.filename().string());
}

bool has_mark(const fs::path& file, std::string_view mark) {
  return is_present(file) && MappedFile(file).bytes().substr(0, 4096).find(mark) != std::string_view::npos;
}

void check_replaceable(std::string_view flag, const fs::path& file, std::string_view mark) {
  if (file.empty() || is_folder(file) || !is_folder(fs::absolute(file).parent_path())) {
    throw InputError("{} {}: name a file in a folder that exists", flag, printable(file.string()));
  }
  if (!is_present(file) || has_mark(file, mark) || MappedFile(file).size() == 0) return;
  throw InputError("{} {}: that file holds something else; name another, or remove it", flag, printable(file.string()));
}

void check_parent(const fs::path& path) {
  if (!path.has_parent_path() || is_folder(path.parent_path())) return;
  throw InputError("cannot write {}: there is no folder {}; create it first", path.string(),
                   path.parent_path().string());
}

}  // namespace cinch::io
