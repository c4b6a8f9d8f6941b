#include "io/tokenizer/token_spec.h"

#include <algorithm>

namespace cinch::io {

bool TokenSpec::lacks_start(std::span<const int32_t> ids) const {
  return bos && (ids.empty() || ids.front() != *bos || text_bytes(*bos) > 0);
}

std::vector<int32_t> TokenSpec::encode(std::string_view text) const {
  std::vector<int32_t> ids;
  tokenizer.encode(text, ids);
  if (lacks_start(ids)) ids.insert(ids.begin(), *bos);
  return ids;
}

bool TokenSpec::stops_at(int32_t id) const { return std::ranges::find(stops, id) != stops.end(); }

int64_t TokenSpec::text_bytes(int32_t id) const {
  // A byte that ends documents, such as a newline, is still text.
  const bool is_mark = !tokenizer.is_bytes() && (id == bos || id == eos || stops_at(id));
  return is_mark || tokenizer.is_special(id) ? 0 : std::ssize(tokenizer.decode({&id, 1}));
}

}  // namespace cinch::io
