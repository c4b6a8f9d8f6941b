#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "distributed/world.h"

// `cinch eval`
namespace cinch::tools {

struct EvalRequest {
  std::filesystem::path run;
  std::vector<std::string> words;  // The command sorts them into the next three.
  std::vector<std::string> overrides;
  std::vector<std::string> sources;  // With neither these nor tasks, the run's held-out data.
  std::vector<std::string> tasks;    // Each FILE or FORMAT=FILE. A format is a preset or a YAML file.
  std::filesystem::path tokenizer;
  std::optional<int32_t> bos;
  int64_t limit = 0;  // On each source's sequences, and each task's examples. Zero for none.
  std::filesystem::path logits;
  int64_t logits_sequences = 0;
  bool json = false;
  bool per_example = false;
};

// Collective. Bad input is a SharedError. Rank 0 shows the progress, and prints the scores.
void eval_command(EvalRequest request, distributed::World& world);

}  // namespace cinch::tools
