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
  void begin_task(const std::string& name) { tasks_.push_back({name}); }
  // To that task. An example that cannot be scored is an InputError.
  void add(const Example& example, const io::TokenSpec& tokens);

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
