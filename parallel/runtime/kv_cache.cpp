#include "parallel/runtime/kv_cache.h"

#include <algorithm>

namespace cinch::parallel {
namespace {

// The first `count` tokens of `from` move to `to`.
void take(CachedTokens& to, Extension& from, int64_t count, int64_t capacity) {
  for (const int32_t id : from.tokens.first(count)) {
    to.ids.push_back(id);
    to.positions.push_back(static_cast<int32_t>(from.past));
    to.rows.push_back(static_cast<int32_t>(from.sequence * capacity + from.past++));
  }
  from.tokens = from.tokens.subspan(count);
}

// It leaves at least the last token, as these passes give no logits.
void prefill(Executor& executor, Extension& extension) {
  for (const auto& [count, program] : executor.rank_plan().prefills) {
    while (std::ssize(extension.tokens) > count) {
      CachedTokens tokens;
      take(tokens, extension, count, executor.plan().execution.cached_tokens);
      executor.run_cached(program, tokens);
    }
  }
}

}  // namespace

std::vector<std::vector<float>> extend_cache(Executor& executor, std::span<const Extension> extensions) {
  const model::Execution& execution = executor.plan().execution;
  const std::vector<SizedProgram>& decodes = executor.rank_plan().decodes;
  std::vector<std::vector<float>> logits(extensions.size());
  CachedTokens waiting;
  std::vector<std::pair<size_t, int64_t>> ends;  // Extensions whose last token is waiting, and in which row.
  const auto decode = [&] {
    const auto& [count, program] =
        *std::ranges::lower_bound(decodes, std::ssize(waiting.ids), {}, &SizedProgram::tokens);
    waiting.ids.resize(count);
    waiting.positions.resize(count);
    waiting.rows.resize(count, static_cast<int32_t>(execution.cache_rows() - 1));
    executor.run_cached(program, std::exchange(waiting, {}));
    for (const auto& [index, row] : std::exchange(ends, {})) logits[index] = executor.logits(row);
  };
  for (size_t index = 0; index < extensions.size(); ++index) {
    Extension rest = extensions[index];
    ensure(!rest.tokens.empty() && rest.past + std::ssize(rest.tokens) <= execution.cached_tokens &&
               rest.sequence < execution.cached_sequences,
           "tokens fit the cache");
    prefill(executor, rest);
    while (!rest.tokens.empty()) {
      if (std::ssize(waiting.ids) == decodes.back().tokens) decode();
      take(waiting, rest, 1, execution.cached_tokens);
    }
    ends.emplace_back(index, std::ssize(waiting.ids) - 1);
  }
  if (!ends.empty()) decode();
  return logits;
}

}  // namespace cinch::parallel
