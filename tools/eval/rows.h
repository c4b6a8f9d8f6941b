#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "inference/inference.h"

namespace cinch::tools {

// One sequence of a pass. It starts as one document of padding, in which no target counts.
struct Row {
  std::span<int32_t> tokens, targets, positions;

  void clear() const;
};

// Rows to score, in any number, and what to do with their losses.
struct Rows {
  int64_t count = 0;
  std::function<void(int64_t index, const Row&)> fill;
  std::function<void(int64_t index, const Row&, std::span<const float> losses)> take;  // Called on one rank.
};

// Collective. It calls `advance` with the rows of each pass that is done.
void score_rows(inference::Inference& model, const Rows& rows, const std::function<void(int64_t)>& advance);

}  // namespace cinch::tools
