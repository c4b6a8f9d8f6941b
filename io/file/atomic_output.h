#pragma once

#include <span>
#include <string>

#include "io/file/files.h"

// Files and folders that appear whole or not at all, also after a crash. Each is written under a partial name, synced,
// and renamed. The next attempt clears what an interrupted one left.
namespace cinch::io {

enum class Writers {
  One,    // The caller sees to that, as by holding the run's FolderLock.
  First,  // While one process writes, a second gets an InputError.
  Many,   // As the tasks of a job array. Each has its own partial file, and the last to commit wins.
};

// It is PATH.cinch.partial until commit(), and is removed if that never comes.
class AtomicFile {
 public:
  // It starts with the first `keep_bytes` of a partial file that was kept.
  explicit AtomicFile(const fs::path& path, Writers writers = Writers::One, int64_t keep_bytes = 0);
  AtomicFile(AtomicFile&&) = delete;
  ~AtomicFile();

  static fs::path partial_of(const fs::path& path) { return path.string() + ".cinch.partial"; }

  void write(std::string_view bytes);
  template <typename Value>
  void put(Value value) {
    write({reinterpret_cast<const char*>(&value), sizeof value});
  }
  // Returns the name under which all that was written can now be read.
  const fs::path& flush();
  // For files that belong together, so that a full disk shows before any of them is committed.
  void sync();
  void commit();
  // From now on the partial file stays if there is no commit, for another attempt to carry on with.
  void keep();

 private:
  fs::path path_;
  fs::path partial_;
  Descriptor lock_;
  OutputFile file_;
  std::string buffer_;
};

void write_atomically(const fs::path& path, std::string_view bytes, Writers writers = Writers::One);

// Those of every AtomicFile. Safe in a signal handler.
void remove_partial_files();

class AtomicFolder {
 public:
  enum class Place {
    // In a run, whose FolderLock the caller holds. It is partial-NAME until commit(). Without that it stays, as other
    // ranks may be writing in it, or a job that has taken the run over.
    InRun,
    // Where a user named it. It is NAME.partial until commit(), and is removed if that never comes. Refuses a path that
    // holds anything or that another process is writing, and a NAME.partial that is the user's.
    Anywhere,
  };

  AtomicFolder(const fs::path& path, Place place);
  AtomicFolder(AtomicFolder&&) = delete;
  ~AtomicFolder();

  // The folder to fill. Whoever writes a file in it syncs that file.
  const fs::path& partial() const { return partial_; }
  // Fails if the name has come to hold anything.
  void commit();
  // In place of commit(): moves those of these entries that it has up into its parent, in this order.
  void commit_entries(std::span<const char* const> names);

 private:
  fs::path path_;
  fs::path partial_;
  Descriptor mark_;  // A locked file, which tells a NAME.partial of ours from a user's.
  bool is_committed_ = false;
};

inline constexpr std::string_view kPartialPrefix = "partial-";
fs::path partial_in_run(const fs::path& folder);

// Whether the first 4 KiB of a file hold `mark`, which cinch puts in the files of one purpose and in no others.
bool has_mark(const fs::path& file, std::string_view mark);

// Refuses an output file unless it is new, is empty or has the mark. `flag` is what the user named it with.
void check_replaceable(std::string_view flag, const fs::path& file, std::string_view mark);

// Refuses a path whose own folder does not exist.
void check_parent(const fs::path& path);

}  // namespace cinch::io
