#include "io/tokenizer/bpe/added.h"

#include <algorithm>
#include <cstring>

#include "core/utf8.h"
#include "io/tokenizer/bpe/formats.h"

namespace cinch::io::bpe {

AddedTokens::AddedTokens(const Definition& definition, bool normalized) {
  for (const AddedToken& token : definition.added) {
    if (token.normalized != normalized) continue;
    std::string& text = tokens_.emplace_back(token).text;
    std::string copy;
    if (normalized) text = std::string(normalize(definition, text, true, copy));
    for (int second = 0; second < 256; ++second) {
      if (text.size() == 1 || static_cast<uint8_t>(text[1]) == second)
        starts_[second << 8 | static_cast<uint8_t>(text[0])] = 1;
    }
  }
  std::ranges::stable_sort(tokens_, {}, &AddedToken::text);
}

size_t AddedTokens::next_candidate(std::string_view text, size_t at) const {
  if (tokens_.empty()) return text.size();
  const char first = tokens_.front().text[0];
  if (first == tokens_.back().text[0]) return std::min(text.find(first, at), text.size());
  for (uint16_t pair = 0; at + 1 < text.size(); ++at) {
    std::memcpy(&pair, text.data() + at, sizeof pair);
    if (starts_[pair] != 0) break;
  }
  return at;
}

// The sorted list serves as a trie: each byte narrows the range of tokens that start like the text.
const AddedToken* AddedTokens::longest_at_start(std::string_view text) const {
  const AddedToken* longest = nullptr;
  auto begin = tokens_.begin();
  auto end = tokens_.end();
  for (size_t at = 0; at < text.size() && begin != end; ++at) {
    const int byte = static_cast<uint8_t>(text[at]);
    const auto byte_of = [&](const AddedToken& token) {
      return at < token.text.size() ? static_cast<uint8_t>(token.text[at]) : -1;
    };
    begin = std::partition_point(begin, end, [&](const AddedToken& token) { return byte_of(token) < byte; });
    end = std::partition_point(begin, end, [&](const AddedToken& token) { return byte_of(token) == byte; });
    if (begin != end && begin->text.size() == at + 1) longest = &*begin;
  }
  return longest;
}

void AddedTokens::encode(std::string_view text, bool skips_special, std::vector<int32_t>& ids,
                         const std::function<void(std::string_view)>& encode_rest) const {
  size_t done = 0;
  // As in `tokenizers`, the search goes on right after a token, even within the white space that it took along.
  for (size_t at = 0; (at = next_candidate(text, at)) < text.size();) {
    const AddedToken* token = longest_at_start(text.substr(at));
    if (token == nullptr || (skips_special && token->special)) {
      at += token == nullptr ? 1 : token->text.size();
      continue;
    }
    std::string_view before = text.substr(done, at - std::min(at, done));
    if (token->strips_left) before = trim_right(before);
    if (!before.empty()) encode_rest(before);
    ids.push_back(token->id);
    at += token->text.size();
    done = token->strips_right ? text.size() - trim_left(text.substr(std::max(at, done))).size() : at;
  }
  if (done < text.size()) encode_rest(text.substr(done));
}

}  // namespace cinch::io::bpe
