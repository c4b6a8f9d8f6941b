#pragma once

#include <string>
#include <vector>

#include "tools/eval/evaluate.h"

namespace CLI {
class App;
}

namespace cinch::launch {

struct EvalArguments {
  tools::EvalRequest request;
  std::vector<std::string> words;  // Files and overrides.
  std::vector<std::string> tasks;
  bool json = false;
  bool per_example = false;
};

void declare_eval(CLI::App& app, EvalArguments& arguments);

// Runs on every rank, reports its own errors once per job, and returns the exit status.
int eval_command(const EvalArguments& arguments);

}  // namespace cinch::launch
