#pragma once

#include <string>
#include <vector>

#include "tools/eval/evaluate.h"

// `cinch eval`
namespace cinch::tools {

struct EvalArguments {
  EvalRequest request;
  std::vector<std::string> words;  // Files and overrides.
  std::vector<std::string> tasks;
  bool json = false;
  bool per_example = false;
};

// Collective. Rank 0 prints the scores.
void eval_command(const EvalArguments& arguments, distributed::World& world);

}  // namespace cinch::tools
