#pragma once

#include <optional>
#include <vector>

#include "io/run/run_directory.h"

namespace cinch::tools {

// A run that is put together in a folder inside its own, and moves up when it is whole. Training would take settings
// without a checkpoint for a run that is to start again.
class NewRun {
 public:
  // Refuses a folder that holds a run, or that a job is using. Clears what an interrupted attempt left.
  explicit NewRun(io::fs::path path);
  // Without commit(), removes all that it made.
  ~NewRun();

  io::RunDirectory& partial() { return *partial_; }
  void commit();

 private:
  // Innermost first. Those that are empty in the end are removed.
  struct NewFolders {
    std::vector<io::fs::path> paths;
    ~NewFolders();
  };

  io::fs::path path_;
  NewFolders created_;
  std::optional<io::RunDirectory> lock_;
  std::optional<io::AtomicFolder> folder_;
  std::optional<io::RunDirectory> partial_;
};

}  // namespace cinch::tools
