#include "io/tokenizer/spans.h"

#include <algorithm>

namespace cinch::io {

std::vector<Range> token_spans(const Tokenizer& tokenizer, std::string_view text, std::span<const int32_t> ids,
                               std::span<const Range> bytes) {
  if (bytes.empty()) return {};
  std::string decoded;
  std::vector<int64_t> starts{0};  // Of each token in that, and then the end.
  for (const int32_t id : ids) starts.push_back(std::ssize(decoded += tokenizer.decode({&id, 1})));
  // A tokenizer may add or strip spaces, and normalize. It does the same to the text up to a place.
  const bool is_unchanged = decoded == text;
  const auto in_decoded = [&](int64_t place) {
    if (is_unchanged) return place;
    std::vector<int32_t> before;
    tokenizer.encode(text.substr(0, place), before);
    return std::ssize(tokenizer.decode(before));
  };
  std::vector<Range> spans;
  for (const Range span : bytes) {
    const Range own{in_decoded(span.begin), in_decoded(span.end)};
    const Range overlapping{std::ranges::upper_bound(starts, own.begin) - starts.begin() - 1,
                            std::ranges::lower_bound(starts, own.end) - starts.begin()};
    const Range tokens = intersect(overlapping, {spans.empty() ? 0 : spans.back().end, std::ssize(ids)});
    if (!own.empty() && !tokens.empty()) spans.push_back(tokens);
  }
  return spans;
}

}  // namespace cinch::io
