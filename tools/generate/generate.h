#pragma once

#include <optional>
#include <string>
#include <vector>

#include "inference/sampler.h"

// `cinch generate`
namespace cinch::tools {

struct GenerateRequest {
  std::string run;
  std::vector<std::string> overrides;
  std::optional<std::string> prompt, prompt_file, prompts;
  bool chat = false;
  std::optional<std::string> system;
  std::string tokenizer;
  int64_t tokens = 256;
  inference::Sampling sampling;
  bool greedy = false;
  bool json = false;
};

void generate_command(const GenerateRequest& request);

}  // namespace cinch::tools
