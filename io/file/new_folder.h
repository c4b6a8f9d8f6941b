#pragma once

#include "io/file/files.h"

namespace cinch::io {

// Refuses a path whose own folder does not exist.
void check_parent(const fs::path& path);

// A folder that is filled under another name, and appears whole on publish(), or not at all.
class NewFolder {
 public:
  // Refuses a path that holds anything, or that another process is writing. Clears what an interrupted attempt left.
  explicit NewFolder(const fs::path& path);
  NewFolder(const NewFolder&) = delete;
  NewFolder& operator=(const NewFolder&) = delete;
  ~NewFolder();

  const fs::path& draft() const { return draft_; }
  void publish();

 private:
  fs::path path_;
  fs::path draft_;
  int mark_ = -1;  // A locked file in the draft, which tells it from a user's folder of that name.
};

}  // namespace cinch::io
