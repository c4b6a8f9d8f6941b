#include "io/data/document_index.h"

#include <algorithm>
#include <array>
#include <boost/iterator/counting_iterator.hpp>
#include <utility>

#include "core/error.h"
#include "core/text.h"

// The index: magic (9 bytes), version (u64), type code (u8), sequence and document counts (u64 each), then per sequence
// its length (i32), then per sequence its byte offset (i64), then the documents. Sequences lie end to end.
namespace cinch::io {
namespace {

constexpr int64_t kSequencesAt = 18;
constexpr int64_t kDocumentsAt = 26;
constexpr int64_t kHeaderBytes = 34;

[[noreturn]] void refuse_order(const fs::path& index) {
  throw InputError("{} lists its documents out of order; copy it again", index.string());
}

}  // namespace

TokenLayout megatron_layout(const MappedFile& index, const fs::path& index_path, int64_t data_bytes) {
  const std::string name = index_path.string();
  if (index.size() < kHeaderBytes || !index.bytes().starts_with(std::string_view("MMIDIDX\0\0", 9)) ||
      index.load<uint64_t>(9) != 1) {
    throw InputError("{} is not a Megatron index (MMIDIDX, version 1); make it with preprocess_data.py", name);
  }
  TokenLayout layout{.is_indexed = true};
  const int code = index.load<uint8_t>(17);
  constexpr std::array kWidths{0, 1, 1, 2, 4, 8, 0, 0, 2};
  if (code >= std::ssize(kWidths) || kWidths.at(code) == 0) {
    throw InputError("{}: type code {} is not one of the integer types (1 to 5, or 8), which token ids need", name,
                     code);
  }
  layout.width = kWidths.at(code);
  layout.is_signed = code != 1 && code != 8;

  const auto sequences = index.load<int64_t>(kSequencesAt);
  if (sequences < 0 || sequences > (index.size() - kHeaderBytes) / 12) {
    throw InputError("{} is too short for its {} sequences; copy it again", name, sequences);
  }
  const int64_t last_length = sequences == 0 ? 0 : index.load<int32_t>(kHeaderBytes + 4 * (sequences - 1));
  const int64_t last_offset = sequences == 0 ? 0 : index.load<int64_t>(kHeaderBytes + 12 * sequences - 8);
  if (last_length < 0 || last_offset != data_bytes - last_length * layout.width || data_bytes % layout.width != 0) {
    throw InputError(
        "{} puts its last {} at byte {}, but its .bin file has {}; one is cut short, or they are not a pair", name,
        counted(last_length, "token"), with_commas(last_offset), counted(data_bytes, "byte"));
  }
  layout.count = data_bytes / layout.width;
  return layout;
}

DocumentIndex::DocumentIndex(const fs::path& bin, const TokenLayout& layout)
    : path_(fs::path(bin).replace_extension(".idx")), tokens_(layout.count), width_(layout.width) {
  const MappedFile index(path_);
  megatron_layout(index, path_, tokens_ * width_);  // It may have been replaced since.
  sequences_ = index.load<int64_t>(kSequencesAt);
  const auto bounds = index.load<int64_t>(kDocumentsAt);
  if (bounds < 0 || bounds > (index.size() - kHeaderBytes - 12 * sequences_) / 8) {
    throw InputError("{} is too short for its {} documents; copy it again", path_.string(), bounds);
  }
  documents_ = std::max<int64_t>(bounds - 1, 0);
  file_.emplace(path_, index.size());
}

int64_t DocumentIndex::load(int64_t offset) const {
  int64_t value = 0;
  file_->read(offset, std::as_writable_bytes(std::span(&value, 1)));
  return value;
}

int64_t DocumentIndex::start_of(int64_t document) const {
  if (document == documents_) return tokens_;
  const int64_t sequence = load(kHeaderBytes + 12 * sequences_ + 8 * document);
  if (sequence == sequences_) return tokens_;
  const int64_t offset =
      Range{0, sequences_}.contains(sequence) ? load(kHeaderBytes + 4 * sequences_ + 8 * sequence) : -1;
  if (offset < 0 || offset > tokens_ * width_) {
    throw InputError("{} puts document {} outside its .bin file; copy it again", path_.string(), document);
  }
  return offset / width_;
}

std::vector<int64_t> DocumentIndex::starts_of(Range documents) const {
  std::vector<int64_t> starts(documents.size());
  if (starts.empty()) return starts;
  file_->read(kHeaderBytes + 12 * sequences_ + 8 * documents.begin, std::as_writable_bytes(std::span(starts)));
  if (!std::is_sorted(starts.begin(), starts.end()) || starts.front() < 0 || starts.back() > sequences_) {
    refuse_order(path_);
  }
  const Range sequences{starts.front(), std::min(starts.back() + 1, sequences_)};
  std::vector<int64_t> offsets(sequences.size());
  file_->read(kHeaderBytes + 4 * sequences_ + 8 * sequences.begin, std::as_writable_bytes(std::span(offsets)));
  for (int64_t& start : starts) start = start == sequences_ ? tokens_ : offsets[start - sequences.begin] / width_;
  return starts;
}

std::vector<Range> DocumentIndex::documents_over(Range tokens) const {
  if (tokens.empty()) return {};
  using Count = boost::counting_iterator<int64_t>;
  const auto first_after = [&](int64_t token, int64_t from) {
    return *std::partition_point(Count(from), Count(documents_), [&](int64_t one) { return start_of(one) <= token; });
  };
  const int64_t second = first_after(tokens.begin, 0);
  const int64_t next = first_after(tokens.end - 1, second);
  std::vector<int64_t> ends = starts_of({second, next});
  ends.push_back(start_of(next));
  std::vector<Range> found;
  int64_t begin = second == 0 ? 0 : start_of(second - 1);
  for (const int64_t end : ends) {
    if (end < begin) refuse_order(path_);
    if (end == begin) continue;
    if (intersect({begin, end}, tokens).empty()) refuse_order(path_);
    found.push_back({std::exchange(begin, end), end});
  }
  return found;
}

void DocumentIndex::find_ends(int64_t first, std::span<uint8_t> ends) const {
  std::ranges::fill(ends, 0);
  const Range tokens{first, first + std::ssize(ends)};
  for (const Range document : documents_over(tokens)) {
    if (document.end <= tokens.end) ends[document.end - 1 - first] = 1;
  }
}

}  // namespace cinch::io
