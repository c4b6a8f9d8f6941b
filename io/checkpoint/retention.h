#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "io/run/blow_ups.h"
#include "io/run/run_directory.h"

namespace cinch::io {

// checkpoint.keep, which is zero for `all`, and checkpoint.keep_every.
struct KeepRule {
  int64_t newest = 0;
  int64_t every = 0;

  bool operator==(const KeepRule&) const = default;
};

// Which checkpoints a job deletes: those that were saved under its own rule, that this rule no longer keeps, and that
// are not the last before a blow-up of the loss.
class Retention {
 public:
  // The job starts after `step`. `run` must outlive it.
  Retention(RunDirectory& run, KeepRule rule, int64_t step);

  // Call it when the job has saved `step`. Returns what it did, as clauses for the log.
  std::vector<std::string> prune(int64_t step);

 private:
  void read_losses(int64_t last_step);
  bool is_under_own_rule(const fs::path& checkpoint);

  RunDirectory& run_;
  KeepRule rule_;
  std::map<int64_t, KeepRule> saved_under_;  // By step, as far as known. A manifest can be slow to read.
  BlowUps blow_ups_;
  int64_t metrics_bytes_read_ = 0;
};

}  // namespace cinch::io
