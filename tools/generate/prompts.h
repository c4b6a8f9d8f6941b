#pragma once

#include <optional>
#include <string>
#include <vector>

#include "io/tokenizer/token_spec.h"
#include "tools/generate/generate.h"

namespace cinch::tools {

// What `cinch generate` continues. There is at least one, and each has an id.
struct Prompts {
  std::vector<std::string> texts;
  std::vector<std::vector<int32_t>> ids;
  std::optional<int32_t> end_of_turn;  // Of a chat. It ends an answer, even if it is none of the model's end tokens.
};

Prompts plain_prompts(const GenerateRequest& request, const io::TokenSpec& tokens);
Prompts chat_prompts(const GenerateRequest& request, const io::TokenSpec& tokens);

}  // namespace cinch::tools
