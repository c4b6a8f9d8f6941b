#pragma once

#include <thread>

#include "tools/prepare/workers.h"
#include "tools/prepare/workspace.h"

namespace cinch::tools::data {

// A reader that turns free chunks into pieces. At any fault it gives its chunk up and stops: the task that writes the
// output then reads that chunk itself, and so reports the corpus's first fault, once.
class Helper {
 public:
  // It counts its pieces in `made`.
  Helper(const Workspace& workspace, Workers& workers, std::atomic<int64_t>& made)
      : workspace_(workspace), workers_(workers), made_(made), next_(workspace.saved_chunks()) {}

  // False if there is no more for it to do.
  bool make_piece(const std::stop_token& stop = {});

 private:
  const Workspace& workspace_;
  Workers& workers_;
  std::atomic<int64_t>& made_;
  int64_t next_;
};

// As many more as it takes, beside the caller's own reader, to keep so many workers busy. They stop when destroyed.
std::vector<std::jthread> start_helpers(const Helper& helper, int threads);

}  // namespace cinch::tools::data
