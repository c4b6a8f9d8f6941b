#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "inference/inference.h"
#include "inference/sampler.h"

namespace cinch::inference {

struct Decoding {
  int64_t tokens = 1;   // The most to draw for each prompt.
  int64_t context = 1;  // The most tokens that the model sees at once.
  Sampling sampling;
  std::vector<int32_t> allowed;  // The ids that may be drawn.
  std::vector<int32_t> ends;     // Those that end a completion.
  // A model whose attention stopped at this id in training sees nothing of a prompt up to the last of them.
  std::optional<int32_t> boundary;
};

struct Completion {
  std::vector<int32_t> ids;  // Without the one that ended it.
  bool ended = false;
  double prompt_seconds = 0;  // From its start to its first token.
  double seconds = 0;         // After that.
};

// Continuous batching: each prompt goes as it would alone, and when one ends, the next takes its slot in the KV cache.
// A sequence's cache holds at most the model's context, so the model meets no position that it was not trained on.
class Decoder {
 public:
  using Prompt = std::vector<int32_t>;

  // Loads the model, with a cache for as many of the prompts as a pass and the memory take. `inference` is on one rank.
  // It and the prompts must outlive this.
  Decoder(Inference& inference, std::span<const Prompt> prompts, Decoding decoding);

  // Calls `drawn` with each token, and `done` with each completion, in the order of the prompts.
  void run(const std::function<void(int32_t)>& drawn, const std::function<void(size_t, const Completion&)>& done);

  int64_t batch() const { return inference_.plan().execution.cached_sequences; }
  // The tokens of cache that a prompt needs.
  int64_t capacity(const Prompt& prompt) const;
  // Of the cache for a sequence of so many tokens. The twin has the reference width in every layer.
  int64_t cache_bytes(int64_t tokens, bool of_twin = false) const;

 private:
  Inference& inference_;
  std::span<const Prompt> prompts_;
  Decoding decoding_;
};

}  // namespace cinch::inference
