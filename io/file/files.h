#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <functional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "core/box.h"

// Files whose every failure names the path and the cause.
namespace cinch::io {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "the stored formats are read in place");

// While it lives, `notify` is called whenever this thread looks up, lists, opens or reads a file through this header,
// so that a slow file system can be told from a hang.
class FileProgress {
 public:
  explicit FileProgress(std::function<void()> notify);
  FileProgress(FileProgress&&) = delete;
  ~FileProgress();

  static void report();

 private:
  std::function<void()> outer_;
};

// Closes the file that it stands for. It converts to what open() returned, which is negative for none.
class Descriptor {
 public:
  enum class Lock { Taken, Busy, Unsupported };

  explicit Descriptor(int number = -1) : number_(number) {}
  // With open()'s flags. A failure leaves its cause in errno, here and in sync().
  Descriptor(const fs::path& path, int flags);
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();

  operator int() const { return number_; }
  // An exclusive flock, without waiting. Many cluster file systems have none.
  Lock try_lock() const;
  bool sync() const;

 private:
  int number_;
};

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

// A file that is read in pieces. Unlike a mapped one, it takes no memory for what has been read. Failures are
// InputErrors.
class InputFile {
 public:
  // `bytes` is the size that the file had when its header was read.
  InputFile(fs::path path, int64_t bytes);

  void read(int64_t offset, std::span<std::byte> bytes) const;

 private:
  fs::path path_;
  Descriptor descriptor_;
};

// A file open for appending, created if need be. Failures are RunErrors.
class OutputFile {
 public:
  // Keeps the first `keep_bytes` of an existing file.
  explicit OutputFile(fs::path path, int64_t keep_bytes = 0);

  void write(std::string_view bytes);
  // Returns once all that was written is on the disk.
  void sync();

 private:
  fs::path path_;
  Descriptor descriptor_;
};

// Flushes a file, or a folder's list of names, to the disk.
void sync_path(const fs::path& path);

// Renames, and returns once the new name is on the disk.
void rename_durably(const fs::path& from, const fs::path& to);

// In a folder that exists. Failures of both are RunErrors.
void create_folder(const fs::path& folder);
void remove_folder(const fs::path& folder);

// Makes a folder to write to, with those above it, and puts the new names on the disk, without which a crash could take
// all that is in them. Also fails for a folder that exists and is read-only.
std::error_code create_durably(const fs::path& folder);
// The folders that this would make, innermost first.
std::vector<fs::path> absent_folders(const fs::path& folder);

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
