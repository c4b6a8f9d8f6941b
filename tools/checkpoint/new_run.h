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
  NewRun(const NewRun&) = delete;
  NewRun& operator=(const NewRun&) = delete;
  // Without publish(), removes all that it made.
  ~NewRun();

  io::RunDirectory& draft() { return *draft_; }
  void publish();

 private:
  void claim();
  void clean_up();

  io::fs::path path_;
  io::fs::path draft_path_;
  std::vector<io::fs::path> created_;  // Folders, innermost first.
  std::optional<io::RunDirectory> claim_;
  std::optional<io::RunDirectory> draft_;
  bool owns_draft_ = false;
};

}  // namespace cinch::tools
