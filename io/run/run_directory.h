#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "io/checkpoint/manifest.h"
#include "io/file/atomic_output.h"
#include "io/file/lock.h"

namespace cinch::io {

std::string checkpoint_name(int64_t step);  // step-00000012
// -1 for a path of any other name.
int64_t checkpoint_step(const fs::path& checkpoint);

// A run's committed checkpoints, oldest first.
std::vector<fs::path> list_checkpoints(const fs::path& run);

// The checkpoint that a user means by a run (its newest) or by a checkpoint's own folder.
fs::path find_checkpoint(const fs::path& run_or_checkpoint);

// The run whose config.yaml this is, if the file lies beside checkpoints.
std::optional<fs::path> run_of_config(const fs::path& file);

// The right to write to a run's folder, which one process of one job holds.
class RunDirectory {
 public:
  // Changes nothing. Refuses a folder that another job is using, or that holds files of the same names as a run's.
  explicit RunDirectory(fs::path path);

  // Creates the folder and records the settings and plan in force. Removes any checkpoint that was left half written
  // or half deleted, and sets aside the metrics of an attempt that left no checkpoint. Returns lines for the log.
  std::vector<std::string> start(const std::string& settings_yaml, const std::string& plan_json);

  // Gives a checkpoint a name that no job reads or removes, so that its step can be saved again, and returns it.
  std::string set_aside(const fs::path& checkpoint);
  // Throws if another job has taken the folder over.
  void check_lock() const { lock_.check(); }

  const fs::path& path() const { return path_; }
  fs::path metrics_path() const { return path_ / "metrics.jsonl"; }

  // Makes the folder that the ranks write their shards to, under a name that no reader takes for a checkpoint.
  fs::path begin_checkpoint(int64_t step);
  // Once all shards of that step are on the disk: adds the manifest, and gives the folder its name.
  fs::path commit_checkpoint(const Manifest& manifest);
  // False if it stays: while a command is reading it, or with a warning if it cannot be deleted.
  bool remove_checkpoint(const fs::path& checkpoint);

 private:
  std::string set_aside_attempt();

  fs::path path_;
  bool is_new_;
  FolderLock lock_;
  std::vector<fs::path> found_;
  std::optional<AtomicFolder> saving_;
};

}  // namespace cinch::io
