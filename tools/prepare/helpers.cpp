#include "tools/prepare/helpers.h"

#include "core/error.h"

namespace cinch::tools::data {
namespace {

// About as many as one thread can inflate gzip for.
constexpr int kWorkersPerReader = 3;

}  // namespace

bool Helper::make_piece(const std::stop_token& stop) {
  const std::optional<int64_t> chunk = stop.stop_requested() ? std::nullopt : workspace_.claim_next(next_);
  if (!chunk) return false;
  try {
    PieceWriter piece(workspace_.draft_of(*chunk));
    Reader reader(workers_, [&](TextBatch batch) { piece.write(std::move(batch)); });
    const int64_t lines = reader.read(workspace_.chunks()[*chunk], 1, [&](int64_t /*bytes*/) {
      if (stop.stop_requested()) throw RunError("stopped");
    });
    reader.finish();
    piece.commit(lines, workspace_.piece_of(*chunk));
    ++made_;
    return true;
  } catch (const std::exception&) {
    workspace_.give_up(*chunk);
    next_ = std::ssize(workspace_.chunks());
    return false;
  }
}

std::vector<std::jthread> start_helpers(const Helper& helper, int threads) {
  std::vector<std::jthread> helpers(ceil_div(threads, kWorkersPerReader) - 1);
  for (std::jthread& thread : helpers) {
    thread = std::jthread([own = helper](const std::stop_token& stop) mutable {
      while (own.make_piece(stop)) continue;
    });
  }
  return helpers;
}

}  // namespace cinch::tools::data
