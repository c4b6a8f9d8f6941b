#include "io/data/data_order.h"

#include <utility>

#include "core/box.h"

namespace cinch::io {

StreamOrder::StreamOrder(StreamProgress progress, int64_t length, const std::optional<Random>& random)
    : progress_(std::move(progress)),
      length_(length),
      sequences_(progress_.packed > 0 ? progress_.packed : (progress_.identity.tokens - 1) / length),
      random_(random),
      cursor_(progress_.joined ? progress_.joined->read : 0) {}

double StreamOrder::epochs() const {
  const std::optional<JoinedOrder>& list = progress_.joined;
  return static_cast<double>(progress_.read) / static_cast<double>(sequences_) +
         (list ? static_cast<double>(list->read) / static_cast<double>(list->sequences) : 0);
}

int64_t StreamOrder::sequence_at(int64_t permutation, int64_t read, int64_t count) const {
  if (!random_) return read % count;
  const Random order = permutation == StreamProgress::kUnmixed ? *random_ : random_->fork(permutation);
  return order.fork(read / count).permuted(read % count, count);
}

std::optional<int64_t> StreamOrder::joined_token(int64_t cursor) const {
  const JoinedOrder& list = *progress_.joined;
  const int64_t index = sequence_at(list.permutation, cursor, list.sequences);
  const Range own{ceil_div(list.first_token, length_), (list.first_token + progress_.identity.tokens - 1) / length_};
  return own.contains(index) ? std::optional(index * length_ - list.first_token) : std::nullopt;
}

int64_t StreamOrder::first_token(int64_t read) const {
  if (const std::optional<JoinedOrder>& list = progress_.joined) {
    while (found_ > read) found_ -= joined_token(--cursor_) ? 1 : 0;
    for (const int64_t end = round_up(list->read, list->sequences); cursor_ < end; ++cursor_) {
      const std::optional<int64_t> token = joined_token(cursor_);
      if (token && found_ == read) return *token;
      found_ += token ? 1 : 0;
    }
  }
  return sequence_at(progress_.permutation, read - found_, sequences_) * length_;
}

}  // namespace cinch::io
