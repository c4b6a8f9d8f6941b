#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/settings.h"
#include "model/settings.h"

namespace cinch::parallel {

// The tokens of one step.
struct Batch {
  int64_t sequence = 1;
  int64_t sequences = 1;
  int64_t micro_batch = 1;  // Sequences per micro-batch.

  int64_t tokens() const { return sequences * sequence; }
  int64_t micro_batches() const { return sequences / micro_batch; }
};

// How a job's ranks are arranged. They are numbered by replica, then stage, then share of the stage's tensor group.
struct Layout {
  enum class Partition { Balanced, Even, Given };

  std::vector<int64_t> tensor{1};  // The ranks of each stage.
  int replicas = 1;
  Partition partition = Partition::Balanced;
  std::vector<int> cuts;  // If Given: the position at which each stage but the first begins, in half layers.
  bool bypass = true;

  static Keys keys();
  // Chooses what the settings leave out, and refuses what cannot run. Without `ranks`, takes one replica.
  static Layout read(Settings& settings, const model::ModelSettings& model, const Batch& batch,
                     std::optional<int> ranks);

  int stages() const { return static_cast<int>(tensor.size()); }
  int ranks_per_replica() const;
  int ranks() const { return replicas * ranks_per_replica(); }
};

inline constexpr int kMaxRanks = 1 << 16;

}  // namespace cinch::parallel
