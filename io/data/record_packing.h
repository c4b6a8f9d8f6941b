#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "io/data/samples.h"

namespace cinch::io {

// The sequences of a stream whose records, such as chats, must stay whole. Each window of about 64 sequences is packed
// on its own, by first-fit decreasing, and again whenever it is read, so no table of records is kept. Stored runs rely
// on the result.
class RecordPacking {
 public:
  // Not in use.
  RecordPacking() = default;
  // It reads the indexes of the stream's files. It is not in use if none holds records, or if the settings cut them.
  RecordPacking(const TokenStream& stream, const DataSettings& settings);

  bool is_used() const { return !windows_.empty(); }
  int64_t sequences() const { return sequences_; }
  // Those of one file of the stream, given its tokens.
  Range sequences_in(Range tokens) const;
  void read(const TokenStream& stream, int64_t sequence, Samples& samples, int64_t row) const;

  // Refuses a stream that is left with no sequence.
  void check_any_fits(const std::string& name) const;
  // For the log: how full the sequences are.
  std::string summary() const;
  // Likewise, the records that are left out for their length. Empty if there are none.
  std::string too_long() const;

  auto fields() { return std::tie(length_, windows_, sequences_, counts_); }

 private:
  // It lies within one file. One of a file without records is cut into sequences as any text is.
  struct Window {
    Range tokens;
    int64_t first_sequence = 0;
    bool has_records = false;
  };
  struct Counts {
    int64_t packed = 0, too_long = 0;  // Records.
    int64_t longest = 0;
    int64_t inputs = 0;  // Those that are not padding.
  };

  void add_records(const TokenStream& stream, Range tokens);

  int64_t length_ = 0;
  std::vector<Window> windows_;
  int64_t sequences_ = 0;
  Counts counts_;
};

}  // namespace cinch::io
