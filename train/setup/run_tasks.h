#pragma once

#include <vector>

#include "io/run/metrics.h"
#include "train/setup/settings.h"
#include "train/tasks/task_set.h"

namespace cinch::train {

// The examples of train.tasks, packed into sequences of the run's length. The constructor and score() are collective.
class RunTasks {
 public:
  // Only rank 0 reads the files, and needs the tokenizer and the run's resolved data.bos.
  RunTasks(const RunSettings& run, const io::Tokenizer& tokenizer, distributed::World& world);

  bool empty() const { return set_.empty(); }
  int64_t truncated() const { return set_.truncated(); }
  // As StepMetrics::tasks. They mean nothing if a pass was abandoned.
  io::NamedValues score(parallel::Executor& executor, distributed::World& world) const;

 private:
  TaskSet set_;
  std::vector<std::vector<Window>> rows_;
};

}  // namespace cinch::train
