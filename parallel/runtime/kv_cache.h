#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "parallel/runtime/executor.h"

namespace cinch::parallel {

// Tokens that follow the first `past` of one of the cached sequences, in place of any that were there.
struct Extension {
  int64_t sequence = 0;
  int64_t past = 0;
  std::span<const int32_t> tokens;
};

// With Execution::cached_tokens: runs the tokens, and gives for each extension the logits of the token after it. The
// passes that a token takes part in depend on its own extension alone, but for those that treat each row by itself.
std::vector<std::vector<float>> extend_cache(Executor& executor, std::span<const Extension> extensions);

}  // namespace cinch::parallel
