#pragma once

#include <vector>

#include "io/tokenizer/token_spec.h"
#include "train/tasks/packing.h"
#include "train/tasks/rows.h"
#include "train/tasks/settings.h"
#include "train/tasks/task.h"
#include "train/tasks/task_score.h"

namespace cinch::train {

// The examples of some tasks, tokenized.
class TaskSet {
 public:
  // Adds at most `limit` examples, unless that is zero. One that cannot be scored is an InputError.
  void read(const TaskSource& source, const std::string& name, int64_t limit, const io::TokenSpec& tokens);

  auto fields() { return std::tie(tasks_, passages_); }
  bool empty() const { return tasks_.empty(); }
  // The examples that are longer than the context.
  int64_t truncated() const;
  std::span<const Passage> passages() const { return passages_; }
  // Collective. `rows` holds every window of the passages.
  std::vector<TaskScore> score(parallel::Executor& executor, distributed::World& world,
                               const std::vector<std::vector<Window>>& rows, ProgressBar& progress) const;

 private:
  void add(const Example& example, const io::TokenSpec& tokens);

  std::vector<TaskScore> tasks_;  // But for what the model gives.
  std::vector<Passage> passages_;
};

}  // namespace cinch::train
