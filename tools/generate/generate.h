#pragma once

#include <optional>
#include <string>
#include <vector>

#include "inference/sampler.h"

namespace CLI {
class App;
}

namespace cinch::launch {

struct GenerateArguments {
  std::string run;
  std::vector<std::string> overrides;
  std::optional<std::string> prompt, prompt_file, prompts;
  std::string tokenizer;
  int64_t tokens = 256;
  inference::Sampling sampling;
  bool greedy = false;
  bool json = false;
};

void declare_generate(CLI::App& app, GenerateArguments& arguments);
// As one process. It returns the exit status, or throws.
int generate_command(const GenerateArguments& arguments);

}  // namespace cinch::launch
