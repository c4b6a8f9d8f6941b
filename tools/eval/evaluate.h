#pragma once

#include <cstdio>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "distributed/world.h"
#include "tools/eval/scores.h"

namespace cinch::tools {

struct TaskName {
  std::string format;  // A preset, a YAML file, or empty.
  std::string file;
};

struct EvalRequest {
  std::filesystem::path run;
  std::vector<std::string> overrides;
  std::vector<std::string> sources;  // With neither these nor tasks, the run's held-out data.
  std::vector<TaskName> tasks;
  std::filesystem::path presets;  // The folder of the tasks' formats.
  std::filesystem::path tokenizer;
  std::optional<int32_t> bos;
  int64_t limit = 0;  // On each source's sequences, and each task's examples. Zero for none.
  std::filesystem::path logits;
  int64_t logits_sequences = 0;
};

// Collective. Bad input is a SharedError. Rank 0 shows progress in `log`.
Scores evaluate(const EvalRequest& request, distributed::World& world, std::FILE* log);

}  // namespace cinch::tools
