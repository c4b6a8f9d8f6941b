#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "io/file/json.h"
#include "tools/analyze/depth/forward_pass.h"
#include "tools/analyze/windows.h"

// The analyses, which docs/reference/analysis.md defines. None knows of any residual design.
namespace cinch::tools::depth {

// What an analysis works with.
struct Experiment {
  LoadedModel& model;
  const Windows& data;
  int64_t windows = 0;
  int64_t targets = 0;  // Those that count, in all windows.
  double threshold = 0;

  int64_t layers() const { return model.settings.layers(); }
  int64_t length() const { return model.runner.placement().tokens; }
  double tokens() const { return static_cast<double>(windows * length()); }
  parallel::TokenBatch window(int64_t index) const { return data.read({index, index + 1}, length()); }
};

// Each gives numbers, vectors and matrices by key. NaN stands where a value is not defined, and is written as null.
io::Json angular_distances(const Experiment& experiment);
io::Json matrix_entropies(const Experiment& experiment);
io::Json causal_scores(const Experiment& experiment);
io::Json permutation_scores(const Experiment& experiment);
io::Json pruning_losses(const Experiment& experiment);
io::Json logit_lens(const Experiment& experiment);
io::Json routing_weights(const Experiment& experiment);
io::Json mixing_ranks(const Experiment& experiment);
io::Json unit_use(const Experiment& experiment);

// What one of them gave, as a line of text.
std::string summary_of(const io::Json& results);

using Vector = std::vector<double>;
using Matrix = std::vector<Vector>;

// Zeros from so many places right of the diagonal on, and NaN before.
Matrix upper_triangle(int64_t size, int64_t gap);
Vector divided(Vector sums, double divisor);
Matrix divided(Matrix sums, double divisor);

// Every state of the intact model on a window.
std::vector<HostMatrix> all_states(ForwardPass& pass, const parallel::TokenBatch& batch);

// Those that the model allows, in the order of their first layers.
std::vector<model::Intervention> possible_swaps(const model::ModelSettings& model);

// The scores of pairs, and the share of late pairs that lie above the threshold.
io::Json with_share(const Experiment& experiment, const Matrix& scores);

}  // namespace cinch::tools::depth
