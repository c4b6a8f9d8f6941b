#pragma once

#include <optional>
#include <string>

#include "io/file/files.h"

namespace cinch::io::corpus {

// A buffered file that is called PATH.cinch.partial until commit(), and is removed if that never comes. Unlike an
// AtomicFile, it refuses a path that another process is writing, and a signal handler can remove it.
class Draft {
 public:
  explicit Draft(const fs::path& path);
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  void write(std::string_view bytes);
  template <typename Value>
  void put(Value value) {
    write({reinterpret_cast<const char*>(&value), sizeof value});
  }
  // Returns the name under which all that was written can now be read.
  const fs::path& flush();
  void sync();
  // After sync().
  void commit();

 private:
  fs::path path_;
  fs::path draft_;
  int lock_;
  std::optional<OutputFile> file_;
  std::string buffer_;
};

// Removes every draft's file. Safe in a signal handler.
void remove_drafts();

}  // namespace cinch::io::corpus
