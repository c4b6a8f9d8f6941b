#include "io/file/new_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <vector>

#include "core/error.h"

namespace cinch::io {
namespace {

namespace fs = io::fs;

constexpr const char* kMarkName = ".cinch-draft";

// The path without links or a final slash, since it is to be renamed onto.
fs::path vacant(const fs::path& given) {
  if (given.empty()) throw InputError("the output's name is empty; name a new folder");
  const fs::path path = (given / "").parent_path();
  check_parent(path);
  std::error_code error;
  if (io::is_present(path) && !io::is_folder(path)) throw InputError("{} is a file; name a new folder", path.string());
  if (io::is_present(path) && !fs::is_empty(path, error)) {
    throw InputError("{} is not empty; name a new folder, or remove this one", path.string());
  }
  if (fs::equivalent(path, ".", error)) {
    throw InputError("{} is the working directory; name a new folder in it", path.string());
  }
  fs::path real = fs::weakly_canonical(fs::absolute(path), error);
  if (error) throw InputError("cannot write to {}: {}; name another folder", path.string(), error.message());
  return real;
}

std::vector<fs::path> entries_of(const fs::path& folder) {
  return {fs::directory_iterator(folder), fs::directory_iterator()};
}

}  // namespace

void check_parent(const fs::path& path) {
  if (!path.has_parent_path() || io::is_folder(path.parent_path())) return;
  throw InputError("cannot write {}: there is no folder {}; create it first", path.string(),
                   path.parent_path().string());
}

NewFolder::NewFolder(const fs::path& path) : path_(vacant(path)), draft_(path_.string() + ".partial") {
  std::error_code error;
  fs::create_directory(draft_, error);
  if (error) throw InputError("cannot create {}: {}; name another folder", draft_.string(), error.message());
  if (!io::is_present(draft_ / kMarkName) && !fs::is_empty(draft_, error)) {
    throw InputError("{} is in the way, and is not cinch's; move it, or name another folder", draft_.string());
  }
  mark_ = open((draft_ / kMarkName).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (mark_ < 0) throw InputError("cannot write to {}: {}; name another folder", draft_.string(), std::strerror(errno));
  // Any other failure is that of a file system without locks.
  if (flock(mark_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    close(mark_);
    throw InputError("another process is writing {}; wait for it, or name another folder", path.string());
  }
  for (const fs::path& entry : entries_of(draft_)) {
    if (entry.filename() != kMarkName) fs::remove_all(entry);
  }
}

NewFolder::~NewFolder() {
  // First, as NFS keeps a file that is open.
  close(mark_);
  std::error_code ignored;
  if (draft_.empty()) {
    fs::remove(path_ / kMarkName, ignored);
  } else {
    fs::remove_all(draft_, ignored);
  }
}

void NewFolder::publish() {
  io::sync_path(draft_);
  io::rename_durably(draft_, path_);  // It fails if anything has appeared there.
  draft_.clear();
}

}  // namespace cinch::io
