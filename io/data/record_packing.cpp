#include "io/data/record_packing.h"

#include <algorithm>
#include <functional>

#include "core/error.h"
#include "core/text.h"

namespace cinch::io {
namespace {

constexpr int64_t kWindowSequences = 64;

using Records = std::vector<Range>;

// data.split may cut a record, which then belongs to neither side.
Records whole_within(Records records, Range tokens) {
  std::erase_if(records, [&](Range record) { return !tokens.contains(record); });
  return records;
}

// The records of each sequence of `room` tokens, without those that are longer. Records and sequences keep the file's
// order as far as they can.
std::vector<Records> first_fit_decreasing(Records records, int64_t room) {
  std::ranges::stable_sort(records, std::greater(), &Range::size);
  std::vector<Records> sequences;
  std::vector<int64_t> left;
  for (const Range record : records) {
    if (record.size() > room) continue;
    const size_t first = std::ranges::find_if(left, [&](int64_t own) { return own >= record.size(); }) - left.begin();
    if (first == left.size()) {
      sequences.emplace_back();
      left.push_back(room);
    }
    sequences[first].push_back(record);
    left[first] -= record.size();
  }
  for (Records& own : sequences) std::sort(own.begin(), own.end());
  std::sort(sequences.begin(), sequences.end(), [](const Records& a, const Records& b) { return a[0] < b[0]; });
  return sequences;
}

}  // namespace

RecordPacking::RecordPacking(const TokenStream& stream, const DataSettings& settings) : length_(settings.sequence) {
  if (settings.cuts_records || !stream.has_records()) return;
  for (size_t file = 0; file < stream.file_ranges().size(); ++file) {
    const Range tokens = stream.tokens_of(file);
    if (stream.file_ranges()[file].file->has_records()) {
      add_records(stream, tokens);
      continue;
    }
    windows_.push_back({tokens, sequences_});
    sequences_ += ceil_div(tokens.size() - 1, length_);
    counts_.inputs += tokens.size() - 1;
  }
}

void RecordPacking::add_records(const TokenStream& stream, Range tokens) {
  for (Range window{0, tokens.begin}; window.end < tokens.end;) {
    window = intersect({window.end, window.end + kWindowSequences * length_}, tokens);
    Records records = stream.records_over(window);
    window.end = std::min(records.back().end, tokens.end);
    records = whole_within(std::move(records), window);
    for (const Range record : records) {
      ++(record.size() > length_ + 1 ? counts_.too_long : counts_.packed);
      counts_.longest = std::max(counts_.longest, record.size());
    }
    windows_.push_back({window, sequences_, true});
    for (const Records& sequence : first_fit_decreasing(std::move(records), length_ + 1)) {
      int64_t size = 0;
      for (const Range record : sequence) size += record.size();
      counts_.inputs += std::min(size, length_);
      ++sequences_;
    }
  }
}

Range RecordPacking::sequences_in(Range tokens) const {
  const auto first_from = [&](int64_t token) {
    const auto window =
        std::ranges::partition_point(windows_, [&](const Window& one) { return one.tokens.begin < token; });
    return window == windows_.end() ? sequences_ : window->first_sequence;
  };
  return {first_from(tokens.begin), first_from(tokens.end)};
}

void RecordPacking::read(const TokenStream& stream, int64_t sequence, Samples& samples, int64_t row) const {
  ensure(Range{0, sequences_}.contains(sequence), "a packed sequence exists");
  const Window& window = *(std::ranges::upper_bound(windows_, sequence, {}, &Window::first_sequence) - 1);
  const int64_t own = sequence - window.first_sequence;
  if (!window.has_records) {
    const int64_t first = window.tokens.begin + own * length_;
    return samples.read(row, stream, intersect({first, first + length_ + 1}, window.tokens));
  }
  const std::vector<Records> sequences =
      first_fit_decreasing(whole_within(stream.records_over(window.tokens), window.tokens), length_ + 1);
  if (own >= std::ssize(sequences)) {
    throw InputError("the index of {} has changed since the start; restore it",
                     stream.slice(window.tokens).file_ranges().front().file->path().string());
  }
  samples.read_records(row, stream, sequences[own]);
}

void RecordPacking::check_any_fits(const std::string& name) const {
  if (sequences_ > 0) return;
  if (counts_.too_long == 0) throw InputError("{} holds no whole record; give or hold out more data", name);
  throw InputError(
      "no record of {} fits a sequence of {}; set data.sequence={} for the longest, or data.packing=stream to cut them",
      name, counted(length_, "token"), counts_.longest - 1);
}

std::string RecordPacking::summary() const {
  return fmt::format("{} packed whole into {}, with {:.1f}% padding", counted(counts_.packed, "record"),
                     counted(sequences_, "sequence"),
                     100 - 100 * static_cast<double>(counts_.inputs) / static_cast<double>(sequences_ * length_));
}

std::string RecordPacking::too_long() const {
  if (counts_.too_long == 0) return "";
  return fmt::format("leaves out {} of {}, as too long for a sequence of {}; data.sequence={} would hold all",
                     with_commas(counts_.too_long), counted(counts_.too_long + counts_.packed, "record"),
                     counted(length_, "token"), counts_.longest - 1);
}

}  // namespace cinch::io
