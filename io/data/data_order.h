#pragma once

#include <cstdint>
#include <optional>

#include "core/random.h"
#include "io/data/data_record.h"

namespace cinch::io {

// The order in which training reads one stream's sequences, epoch after epoch. Stored runs rely on it. For one thread
// at a time.
class StreamOrder {
 public:
  // Without `random`, every epoch is in the order of the files. The stream holds at least one sequence of `length`.
  StreamOrder(StreamProgress progress, int64_t length, const std::optional<Random>& random);

  // As it was given.
  const StreamProgress& progress() const { return progress_; }
  // Those of one epoch.
  int64_t sequences() const { return sequences_; }
  // The epochs that progress() comes to.
  double epochs() const;

  // Where the sequence starts that follows `read` others. Packed sequences count as lying end to end, padding and all.
  int64_t first_token(int64_t read) const;

 private:
  int64_t sequence_at(int64_t permutation, int64_t read, int64_t count) const;
  // Where the sequence at an index of the joined list's order starts, if it lies within this stream.
  std::optional<int64_t> joined_token(int64_t cursor) const;

  StreamProgress progress_;
  int64_t length_;
  int64_t sequences_;
  std::optional<Random> random_;
  // The joined list's order can only be searched. Training asks for nearby sequences, so the search keeps its cursor.
  mutable int64_t cursor_;
  mutable int64_t found_ = 0;  // This stream's sequences before the cursor.
};

}  // namespace cinch::io
