#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "core/progress_bar.h"
#include "parallel/runtime/executor.h"

namespace cinch::train {

// One sequence of a pass. It starts as one document of padding, in which no target counts.
struct PackedRow {
  std::span<int32_t> tokens, targets, positions;

  void clear() const;
};

using FillRow = std::function<void(int64_t index, const PackedRow&)>;
using TakeLosses = std::function<void(int64_t index, const PackedRow&, std::span<const float> losses)>;

// Collective. Each row's losses are taken on one rank. The progress counts tokens, padding included. It gives up once a
// rank has abandoned a pass.
void score_rows(parallel::Executor& executor, distributed::World& world, int64_t rows, const FillRow& fill,
                const TakeLosses& take, ProgressBar& progress);

}  // namespace cinch::train
