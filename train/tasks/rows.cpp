#include "train/tasks/rows.h"

#include <algorithm>
#include <numeric>

namespace cinch::train {

void PackedRow::clear() const {
  std::ranges::fill(tokens, 0);
  std::ranges::fill(targets, device::kMasked);
  std::iota(positions.begin(), positions.end(), 0);
}

void score_rows(parallel::Executor& executor, distributed::World& world, int64_t rows, const FillRow& fill,
                const TakeLosses& take, ProgressBar& progress) {
  const parallel::Plan& plan = executor.plan();
  const int64_t length = plan.batch.sequence;
  std::vector<int32_t> tokens, targets, positions;
  const auto row_at = [&](int64_t at) {
    const auto part = [&](std::vector<int32_t>& all) { return std::span(all).subspan(at * length, length); };
    return PackedRow{part(tokens), part(targets), part(positions)};
  };
  for (int64_t first = 0; first < rows; first += plan.batch.sequences) {
    if (distributed::on_any_rank(world, executor.has_abandoned())) return;
    const int64_t count = std::min(plan.batch.sequences, rows - first);
    const Range own = shard(count, plan.layout.data_replicas(), plan.data_replica_of(world.rank())).shifted(first);
    // Every replica takes as many micro-batches as the one with the most rows, which may need its experts.
    const int64_t padded = round_up(ceil_div(count, plan.layout.data_replicas()), plan.layout.micro_batch);
    for (std::vector<int32_t>* all : {&tokens, &targets, &positions}) all->resize(padded * length);
    distributed::together(world, [&] {
      for (int64_t at = 0; at < padded; ++at) {
        row_at(at).clear();
        if (at < own.size() && executor.rank_plan().reads_tokens) fill(own.begin + at, row_at(at));
      }
    });
    executor.set_tokens(tokens, targets, std::span(positions).first(executor.has_documents() ? positions.size() : 0));
    executor.evaluate(static_cast<int>(padded / plan.layout.micro_batch));
    const std::span<const float> losses = executor.losses(own.size() * length);
    for (int64_t at = 0; at < std::ssize(losses) / length; ++at) {
      take(own.begin + at, row_at(at), losses.subspan(at * length, length));
    }
    progress.add(count * length);
  }
}

}  // namespace cinch::train
