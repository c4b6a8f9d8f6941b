#include "io/data/samples.h"

#include <algorithm>

#include "core/ensure.h"

namespace cinch::io {

Samples::Samples(const DataSettings& settings)
    : length_(settings.sequence),
      documents_(settings.documents),
      has_positions_(settings.has_positions()),
      boundaries_{settings.eos, settings.cuts_at_eos},
      pad_(settings.pad) {}

void Samples::reset(int64_t rows) {
  tokens_.assign(rows * length_, 0);
  targets_.assign(tokens_.size(), kMasked);
  positions_.resize(has_positions_ ? tokens_.size() : 0);
  for (int64_t i = 0; i < std::ssize(positions_); ++i) positions_[i] = static_cast<int32_t>(i % length_);
}

void Samples::read(int64_t row, const TokenStream& stream, Range tokens) {
  ids_.resize(tokens.size());
  stream.read(tokens.begin, ids_);
  ends_.assign(ids_.size(), 0);
  if (documents_) stream.find_ends(tokens.begin, ids_, boundaries_, ends_);
  fill(row);
}

void Samples::read_records(int64_t row, const TokenStream& stream, std::span<const Range> records) {
  ids_.clear();
  ends_.clear();
  std::vector<uint8_t> own_ends;
  for (const Range record : records) {
    ids_.resize(ids_.size() + record.size());
    const std::span<int32_t> ids = std::span(ids_).last(record.size());
    stream.read(record.begin, ids);
    if (ids[0] >= 0) ids[0] = ~ids[0];
    own_ends.assign(ids.size(), 0);
    if (documents_ && boundaries_.cuts_at_eos) stream.find_ends(record.begin, ids, boundaries_, own_ends);
    own_ends.back() = 1;
    ends_.insert(ends_.end(), own_ends.begin(), own_ends.end());
  }
  fill(row);
}

void Samples::fill(int64_t row) {
  const int64_t count = std::ssize(ids_);
  ensure(count <= length_ + 1 && (row + 1) * length_ <= std::ssize(tokens_), "a sequence fits its row");
  const int64_t start = row * length_;
  for (int64_t i = 0; i + 1 < count; ++i) {
    tokens_[start + i] = ids_[i] < 0 ? ~ids_[i] : ids_[i];
    targets_[start + i] = ids_[i + 1] < 0 || ids_[i + 1] == pad_ ? kMasked : ids_[i + 1];
  }
  if (!has_positions_) return;
  for (int64_t at = start + 1; at < start + length_; ++at) {
    positions_[at] = at - start < count && ends_[at - start - 1] != 0 ? 0 : positions_[at - 1] + 1;
  }
}

int64_t Samples::counted(Range rows) const {
  const std::span<const int32_t> part = targets().subspan(rows.begin * length_, rows.size() * length_);
  return std::ssize(part) - std::ranges::count(part, kMasked);
}

}  // namespace cinch::io
