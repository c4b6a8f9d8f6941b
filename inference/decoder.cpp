#include "inference/decoder.h"

#include <algorithm>
#include <map>

#include "core/clock.h"
#include "device/cpu/threads.h"
#include "model/layers/cache.h"
#include "parallel/runtime/kv_cache.h"

namespace cinch::inference {
namespace {

// A prompt that is being continued.
struct Sequence {
  size_t index;
  Sampler sampler;
  std::vector<int32_t> latest;  // Not yet in the cache.
  std::vector<int32_t> context;
  Completion completion;

  // Where the latest tokens do not fit, the cache starts again from the end of the text: with as many tokens as are
  // new, up to all that fit, and at least half of that.
  parallel::Extension extend(int64_t slot, int64_t capacity, std::optional<int32_t> boundary) {
    int64_t past = std::ssize(context);
    context.insert(context.end(), latest.begin(), latest.end());
    if (const auto end = std::find(context.rbegin() + 1, context.rend(), boundary); end != context.rend()) {
      context.erase(context.begin(), end.base());
      past = 0;
    }
    if (std::ssize(context) > capacity) {
      context.erase(context.begin(), context.end() - std::clamp(std::ssize(latest), ceil_div(capacity, 2), capacity));
      past = 0;
    }
    return {slot, past, std::span(context).subspan(past)};
  }
};

using Slots = std::map<int64_t, Sequence>;  // By their slot in the KV cache.

// Leaves each sequence's next token in `latest`.
void step(parallel::Executor& executor, Slots& slots, std::optional<int32_t> boundary) {
  std::vector<parallel::Extension> extensions;
  for (auto& [slot, sequence] : slots) {
    extensions.push_back(sequence.extend(slot, executor.plan().execution.cached_tokens, boundary));
  }
  const std::vector<std::vector<float>> logits = parallel::extend_cache(executor, extensions);
  device::cpu::parallel_items(std::ssize(extensions), [&](int64_t i) {
    Sequence& sequence = slots.at(extensions[i].sequence);
    sequence.latest = {sequence.sampler.draw(logits[i])};
  });
}

}  // namespace

Decoder::Decoder(Inference& inference, std::span<const Prompt> prompts, Decoding decoding)
    : inference_(inference), prompts_(prompts), decoding_(std::move(decoding)) {
  Inference::Shape shape{.sequences = std::min(std::ssize(prompts), device::kFewRows)};
  for (const Prompt& prompt : prompts) shape.cached_tokens = std::max(shape.cached_tokens, capacity(prompt));
  inference.load(shape);
}

void Decoder::run(const std::function<void(int32_t)>& drawn,
                  const std::function<void(size_t, const Completion&)>& done) {
  Slots slots;
  std::map<size_t, Completion> finished;
  for (size_t started = 0, given = 0; given < prompts_.size();) {
    for (int64_t slot = 0; slot < batch() && started < prompts_.size(); ++slot) {
      if (slots.contains(slot)) continue;
      slots.emplace(slot, Sequence{started, {decoding_.sampling, decoding_.allowed}, prompts_[started]});
      ++started;
    }
    const Clock::time_point start = Clock::now();
    step(inference_.executor(), slots, decoding_.boundary);
    const double seconds = seconds_since(start);
    for (auto next = slots.begin(); next != slots.end();) {
      Completion& completion = next->second.completion;
      const int32_t id = next->second.latest.front();
      (completion.ids.empty() ? completion.prompt_seconds : completion.seconds) += seconds;
      completion.ended = std::ranges::count(decoding_.ends, id) > 0;
      if (!completion.ended) drawn(completion.ids.emplace_back(id));
      const bool is_done = completion.ended || std::ssize(completion.ids) == decoding_.tokens;
      if (is_done) finished.emplace(next->second.index, std::move(completion));
      next = is_done ? slots.erase(next) : std::next(next);
    }
    for (; finished.contains(given); ++given) done(given, finished.extract(given).mapped());
  }
}

int64_t Decoder::capacity(const Prompt& prompt) const {
  return std::min(std::ssize(prompt) + decoding_.tokens - 1, decoding_.context);
}

int64_t Decoder::cache_bytes(int64_t tokens, bool of_twin) const {
  const parallel::Plan& plan = inference_.plan();
  const model::ModelSettings& model = plan.model;
  const bool has_one_size = std::ranges::min(model.head_sizes) == std::ranges::max(model.head_sizes);
  int64_t values = 0;
  for (int64_t layer = 0; layer < model.layers(); ++layer) {
    // The twin has other heads, or as many of another size.
    int64_t keys = model.kv_heads[layer];
    int64_t size = model.head_sizes[layer];
    int64_t& follows = has_one_size ? keys : size;
    if (of_twin && !model.fixes_attention) follows = ceil_div(follows * model.width, model.widths[layer]);
    values +=
        2 * keys * round_up(size, plan.execution.head_multiple()) * model::kept_tokens(tokens, model.windows[layer]);
  }
  return values * device::size_of(plan.execution.dtype);
}

}  // namespace cinch::inference
