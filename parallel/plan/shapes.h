#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "core/settings.h"
#include "model/settings.h"
#include "parallel/plan/layout.h"

// The arithmetic of grouping ranks: replicas, pipeline ranks, tensor degrees and the micro-batch.
namespace cinch::parallel {

// What the settings fix of them.
struct ShapeLimits {
  std::optional<int> pipeline;
  std::vector<int64_t> tensor;  // Left open, one degree for all pipeline ranks, or one for each.
  std::optional<int64_t> micro_batch;
  std::optional<int> expert;
  std::optional<int> shard_weights;
  std::optional<int> context;
  std::optional<bool> sequence;
  int64_t most_pipeline_ranks = 1;
};

// Every tensor-parallel rank needs a head, a column of every MLP and a row of the vocabulary. Also names what sets the
// limit.
std::pair<int64_t, const char*> largest_degree(const model::ModelSettings& model);

// Copies of `base` with each grouping that is worth trying. Without `ranks`, only the smallest single replica.
std::vector<Layout> list_shapes(const model::ModelSettings& model, const Batch& batch, const Layout& base,
                                const ShapeLimits& limits, std::optional<int> ranks);

// For ranks of these kinds, which may repeat from replica to replica: the lists of unequal degrees that have one for
// each kind.
std::vector<std::vector<int64_t>> degrees_by_kind(const std::vector<int>& kinds, const model::ModelSettings& model);

// For when there is none: names the rule that the simplest grouping breaks.
[[noreturn]] void refuse_shape(const Settings& settings, const model::ModelSettings& model, const Batch& batch,
                               const ShapeLimits& limits, std::optional<int> ranks);

}  // namespace cinch::parallel
