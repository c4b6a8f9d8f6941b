#include "tools/prepare/batcher.h"

#include <utility>

#include "core/utf8.h"
#include "io/tokenizer/bpe/unicode.h"

namespace cinch::tools::data {
namespace {

constexpr size_t kMostParts = 1 << 14;
constexpr size_t kLongestPart = 1 << 20;
// Longer than any added token.
constexpr size_t kContextBytes = 1100;
constexpr int kMostTrials = 64;

// The first letter of the general category, but Z for all white space.
char kind_at(std::string_view text, size_t at) {
  const char32_t code = first_character(text.substr(at)).code;
  return is_white_space(code) ? 'Z' : io::bpe::major_category(code);
}

bool keeps_ids(const io::Tokenizer& tokenizer, std::string_view text, size_t cut) {
  const size_t begin = character_start(text, cut - kContextBytes);
  const size_t end = character_start(text, cut + kContextBytes);
  std::vector<int32_t> whole;
  std::vector<int32_t> halves;
  tokenizer.encode(text.substr(begin, end - begin), whole);
  tokenizer.encode(text.substr(begin, cut - begin), halves);
  tokenizer.encode(text.substr(cut, end - cut), halves, io::Tokenizer::Part::Later);
  return whole == halves;
}

// The last place up to `at` where a run of one kind of character ends, and where a trial shows that a cut keeps the
// ids, whatever the tokenizer's patterns are. Zero if there is none.
size_t find_cut(const io::Tokenizer& tokenizer, std::string_view text, size_t at) {
  if (tokenizer.is_bytes()) return at;
  for (int trials = 0; at > kContextBytes && trials < kMostTrials;) {
    const size_t previous = character_start(text, at - 1);
    const char before = kind_at(text, previous);
    const char after = kind_at(text, at);
    if (before != after && before != 'Z' && after != 'M') {
      if (keeps_ids(tokenizer, text, at)) return at;
      ++trials;
    }
    at = previous;
  }
  return 0;
}

}  // namespace

Batcher::Batcher(io::Tokenizer tokenizer, Deliver deliver)
    : tokenizer_(std::move(tokenizer)), deliver_(std::move(deliver)) {}

void Batcher::append(std::string_view text, bool is_target) {
  if (text.empty()) return;
  if (in_document_ && is_target != is_target_) end_part(false);
  is_target_ = is_target;
  in_document_ = true;
  batch_.text += text;
  if (batch_.text.size() - part_start() >= searched_ + kBatchBytes) cut();
}

void Batcher::end_part(bool ends_document) {
  batch_.parts.push_back({batch_.text.size(), is_target_, ends_document, is_undivided_, place_});
  place_ = ends_document ? io::Tokenizer::Part::First : io::Tokenizer::Part::Later;
  searched_ = 0;
}

void Batcher::cut() {
  const std::string_view part = std::string_view(batch_.text).substr(part_start());
  const size_t latest = character_start(part, part.size() - kContextBytes - 1);
  size_t at = find_cut(tokenizer_, part, latest);
  if (at == 0 && part.size() < kLongestPart) {
    searched_ = part.size();
    return;
  }
  if (at == 0) {
    at = latest;
    ++batch_.tally.forced_cuts;
  }
  const std::string rest(part.substr(at));
  batch_.text.resize(batch_.text.size() - rest.size());
  end_part(false);
  flush();
  batch_.text = rest;
}

void Batcher::end_document(bool is_record) {
  if (!std::exchange(in_document_, false)) {
    batch_.tally.empty_records += is_record ? 1 : 0;
    return;
  }
  end_part(true);
  if (batch_.text.size() >= kBatchBytes || batch_.parts.size() >= kMostParts) flush();
}

void Batcher::flush() {
  if (!batch_.parts.empty() || batch_.tally != Tally{}) deliver_(std::exchange(batch_, {}));
}

}  // namespace cinch::tools::data
