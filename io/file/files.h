#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <string_view>
#include <vector>

#include "core/box.h"

// Files whose every failure names the path and the cause.
namespace cinch::io {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "the stored formats are read in place");

// A whole regular file, mapped read-only. Failing to open it is an InputError.
class MappedFile {
 public:
  explicit MappedFile(const fs::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::string_view bytes() const { return bytes_; }
  int64_t size() const { return std::ssize(bytes_); }
  // The value stored at any alignment. The caller has checked that it lies within the file.
  template <typename Value>
  Value load(int64_t offset) const {
    Value value;
    std::memcpy(&value, bytes_.data() + offset, sizeof value);
    return value;
  }
  // Stops counting the pages read so far as this process's memory. They stay readable.
  void release_pages() const;

 private:
  std::string_view bytes_;
};

// A file open for appending, created if need be. Failures are RunErrors.
class OutputFile {
 public:
  // Keeps the first `keep_bytes` of an existing file.
  explicit OutputFile(fs::path path, int64_t keep_bytes = 0);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::string_view bytes);
  // Returns once all that was written is on the disk.
  void sync();

 private:
  fs::path path_;
  int descriptor_;
};

// A file that appears whole under its name on commit(), or not at all.
class AtomicFile {
 public:
  explicit AtomicFile(const fs::path& path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::string_view bytes) { file_.write(bytes); }
  void commit();

 private:
  fs::path path_;
  fs::path draft_;
  OutputFile file_;
};

void write_atomically(const fs::path& path, std::string_view bytes);

// Flushes a file, or a folder's list of names, to the disk.
void sync_path(const fs::path& path);

// Renames, and returns once the new name is on the disk.
void rename_durably(const fs::path& from, const fs::path& to);

// Only "no such file" means absent. Any other failure to look, a broken link on the way included, throws as
// fail_to_read does.
bool is_present(const fs::path& path);
bool is_folder(const fs::path& path);
// Whether both are present, and are one file or folder.
bool is_same_file(const fs::path& one, const fs::path& other);
// The paths in a folder, in no order. None if it is absent, or a file.
std::vector<fs::path> list_folder(const fs::path& folder);

// False for any failure to look. Only for callers whose result is the same without the file, as when there is a copy.
bool is_reachable(const fs::path& path);

}  // namespace cinch::io
