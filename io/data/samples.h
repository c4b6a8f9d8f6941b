#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "io/data/token_stream.h"

namespace cinch::io {

// Sequences as a model takes them, in rows of data.sequence that lie end to end.
class Samples {
 public:
  static constexpr int32_t kMasked = -1;

  explicit Samples(const DataSettings& settings);

  // Makes so many rows of padding, in which no target counts.
  void reset(int64_t rows);
  // Fills a row from up to data.sequence + 1 tokens. What they leave of it stays padding.
  void read(int64_t row, const TokenStream& stream, Range tokens);
  // The same from whole records, end to end. None predicts the next one, and each is a document.
  void read_records(int64_t row, const TokenStream& stream, std::span<const Range> records);

  std::span<const int32_t> tokens() const { return tokens_; }
  std::span<const int32_t> targets() const { return targets_; }
  // From the start of each token's document within its row. Empty unless the settings have positions.
  std::span<const int32_t> positions() const { return positions_; }
  // The targets in these rows that are not masked.
  int64_t counted(Range rows) const;

 private:
  // From ids_ and ends_.
  void fill(int64_t row);

  int64_t length_;
  bool documents_, has_positions_;
  Boundaries boundaries_;
  std::optional<int32_t> pad_;
  std::vector<uint8_t> ends_;
  std::vector<int32_t> ids_, tokens_, targets_, positions_;
};

}  // namespace cinch::io
