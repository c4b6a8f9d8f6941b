#pragma once

#include <cstdint>
#include <vector>

#include "model/unit.h"
#include "parallel/runtime/eager_runner.h"
#include "train/setup/settings.h"

namespace cinch::train {

struct MiniatureSize {
  int64_t sequence = 0;
  int64_t extent = 0;  // Widths, inner sizes and the vocabulary shrink to about this, or less if a unit is too large.
  int context = 1;     // With more ranks, each takes its own tokens, and noise for the others' keys.
};

// Several tiles of cuDNN's, of CUTLASS's and of ours.
inline constexpr MiniatureSize kFullMiniature{304, 1024};
// The emulated device has no tiles, and is slow.
inline constexpr MiniatureSize kEmulatedMiniature{8, 32};

// A few units of a run's model, with its head sizes and all its options, and one for its optimizer. They do not follow
// one another: each is to run alone, on one rank.
struct Miniature {
  std::vector<model::Unit> units;
  parallel::TokenBatch batch;
};

// Where the model has many head sizes, ranks take different ones.
Miniature make_miniature(const RunSettings& run, MiniatureSize size, int rank);

}  // namespace cinch::train
