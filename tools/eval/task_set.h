#pragma once

#include <vector>

#include "io/tokenizer/token_spec.h"
#include "tools/eval/packing.h"
#include "tools/eval/rows.h"
#include "tools/eval/scores.h"
#include "tools/eval/task.h"

namespace cinch::tools {

// The examples of some tasks, tokenized.
class TaskSet {
 public:
  // An example that cannot be scored is an InputError that names its file and line.
  void add(const std::string& name, const Task& task, const io::TokenSpec& tokens);

  bool empty() const { return tasks_.empty(); }
  std::span<const Passage> passages() const { return passages_; }
  // Collective. `rows` holds every window of the passages.
  std::vector<TaskScore> score(inference::Inference& model, const std::vector<std::vector<Window>>& rows,
                               ProgressBar& progress) const;

 private:
  std::vector<TaskScore> tasks_;  // But for what the model gives.
  std::vector<Passage> passages_;
};

}  // namespace cinch::tools
