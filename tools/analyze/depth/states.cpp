// The analyses of the intact model's depth states.
#include <algorithm>
#include <numbers>

#include "tools/analyze/depth/analyses.h"
#include "tools/analyze/statistics.h"

namespace cinch::tools::depth {
namespace {

double dot(std::span<const float> a, std::span<const float> b) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t i = 0; i < a.size(); ++i) sum += static_cast<double>(a[i]) * b[i];
  return sum;
}

// Of the first `width` coordinates of each piece.
double matrix_entropy(const Values& state, int64_t piece, int64_t width) {
  std::vector<double> matrix;
  matrix.reserve(state.all.size() / piece * width);
  for (auto at = state.all.begin(); at != state.all.end(); at += piece) matrix.insert(matrix.end(), at, at + width);
  const int64_t most = std::min(state.rows, std::ssize(matrix) / state.rows);
  return spectral_entropy(matrix, state.rows, 2) / std::log(static_cast<double>(most));
}

}  // namespace

std::vector<Values> all_states(Walk& walk, const Passage& passage) {
  walk.start(passage);
  std::vector<Values> states{walk.state()};
  while (!walk.is_at_end()) {
    walk.pass_layer();
    states.push_back(walk.state());
  }
  return states;
}

Figures angular_distances(const Bench& bench) {
  const int64_t count = bench.layers() + 1;
  const int64_t length = bench.length();
  Figure sums = Figure::triangle("matrix", count, 1);
  Walk walk(bench.runner);
  std::vector<double> norms(count * length);
  for (int64_t window = 0; window < bench.windows; ++window) {
    const std::vector<Values> states = all_states(walk, bench.window(window));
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
          sums.at(i, j) += std::acos(std::clamp(cosine, -1.0, 1.0));
        }
      }
    }
  }
  return with_share(bench, sums.over(std::numbers::pi * bench.tokens()));
}

Figures matrix_entropies(const Bench& bench) {
  const model::ModelSettings& model = bench.model();
  const int64_t piece = model::widest(model);
  const int64_t count = bench.layers() + 1;
  Figure whole = Figure::list("entropy", count);
  Figure written = Figure::list("written", count);
  Walk walk(bench.runner);
  for (int64_t window = 0; window < bench.windows; ++window) {
    const std::vector<Values> states = all_states(walk, bench.window(window));
#pragma omp parallel for schedule(dynamic)
    for (int64_t cut = 0; cut < count; ++cut) {
      const int64_t width = cut == 0 ? model.width : model.widths[cut - 1];
      const double entropy = matrix_entropy(states[cut], piece, piece);
      whole.values[cut] += entropy;
      written.values[cut] += width == piece ? entropy : matrix_entropy(states[cut], piece, width);
    }
  }
  const auto windows = static_cast<double>(bench.windows);
  return {whole.over(windows), written.over(windows)};
}

}  // namespace cinch::tools::depth
