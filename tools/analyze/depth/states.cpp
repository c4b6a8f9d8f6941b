// The analyses of the intact model's depth states.
#include <algorithm>
#include <numbers>

#include "tools/analyze/depth/analyses.h"
#include "tools/analyze/statistics.h"

namespace cinch::tools::depth {
namespace {

// Of the first `width` coordinates of each piece.
double matrix_entropy(const HostMatrix& state, int64_t piece, int64_t width) {
  std::vector<double> matrix;
  matrix.reserve(state.values.size() / piece * width);
  for (auto at = state.values.begin(); at != state.values.end(); at += piece)
    matrix.insert(matrix.end(), at, at + width);
  const int64_t most = std::min(state.rows, std::ssize(matrix) / state.rows);
  return spectral_entropy(matrix, state.rows, 2) / std::log(static_cast<double>(most));
}

}  // namespace

std::vector<HostMatrix> all_states(ForwardPass& pass, const parallel::TokenBatch& batch) {
  pass.start(batch);
  std::vector<HostMatrix> states{pass.state()};
  while (!pass.is_at_end()) {
    pass.run_layer();
    states.push_back(pass.state());
  }
  return states;
}

io::Json angular_distances(const Experiment& experiment) {
  const int64_t count = experiment.layers() + 1;
  const int64_t length = experiment.length();
  Matrix sums = upper_triangle(count, 1);
  ForwardPass pass(experiment.model);
  std::vector<double> norms(count * length);
  for (int64_t window = 0; window < experiment.windows; ++window) {
    const std::vector<HostMatrix> states = all_states(pass, experiment.window(window));
#pragma omp parallel for
    for (int64_t i = 0; i < count * length; ++i) {
      const std::span<const float> row = states[i / length].row(i % length);
      norms[i] = std::sqrt(dot(row, row));
    }
#pragma omp parallel for schedule(dynamic)
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t t = 0; t < length; ++t) {
        for (int64_t j = i + 1; j < count; ++j) {
          const double both = norms[i * length + t] * norms[j * length + t];
          const double cosine = both == 0 ? 0 : dot(states[i].row(t), states[j].row(t)) / both;
          sums[i][j] += std::acos(std::clamp(cosine, -1.0, 1.0));
        }
      }
    }
  }
  return with_share(experiment, divided(sums, std::numbers::pi * experiment.tokens()));
}

io::Json matrix_entropies(const Experiment& experiment) {
  const model::ModelSettings& model = experiment.model.settings;
  const int64_t piece = model::widest(model);
  const int64_t count = experiment.layers() + 1;
  Vector whole(count);
  Vector written(count);
  ForwardPass pass(experiment.model);
  for (int64_t window = 0; window < experiment.windows; ++window) {
    const std::vector<HostMatrix> states = all_states(pass, experiment.window(window));
#pragma omp parallel for schedule(dynamic)
    for (int64_t cut = 0; cut < count; ++cut) {
      const int64_t width = cut == 0 ? model.width : model.widths[cut - 1];
      const double entropy = matrix_entropy(states[cut], piece, piece);
      whole[cut] += entropy;
      written[cut] += width == piece ? entropy : matrix_entropy(states[cut], piece, width);
    }
  }
  const auto windows = static_cast<double>(experiment.windows);
  return {{"entropy", divided(whole, windows)}, {"written", divided(written, windows)}};
}

}  // namespace cinch::tools::depth
