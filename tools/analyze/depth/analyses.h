#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "tools/analyze/depth/forward_pass.h"

// The analyses, which docs/analysis.md defines. None knows of any residual design.
namespace cinch::tools::depth {

// A number, a list or a matrix, by how many `dims` it has. NaN stands where a value is not defined.
struct Figure {
  std::string key;
  std::vector<int64_t> dims;
  std::vector<double> values;

  static Figure number(std::string key, double value) { return {std::move(key), {}, {value}}; }
  static Figure list(std::string key, int64_t size) { return {std::move(key), {size}, std::vector<double>(size)}; }
  static Figure matrix(std::string key, int64_t rows, int64_t cols) {
    return {std::move(key), {rows, cols}, std::vector<double>(rows * cols)};
  }
  // Zeros from so many places right of the diagonal on.
  static Figure triangle(std::string key, int64_t size, int64_t gap);

  double& at(int64_t row, int64_t col) { return values[row * dims[1] + col]; }
  Figure over(double divisor) const;
};
using Figures = std::vector<Figure>;

// What an analysis works with.
struct Bench {
  Runner& runner;
  int64_t windows = 0;
  int64_t targets = 0;                           // Those that count, in all windows.
  std::function<Passage(int64_t index)> window;  // Good until the next call.
  double threshold = 0;

  const model::ModelSettings& model() const { return runner.subject().model; }
  int64_t layers() const { return model().layers(); }
  int64_t length() const { return runner.placement().tokens; }
  double tokens() const { return static_cast<double>(windows * length()); }
};

Figures angular_distances(const Bench& bench);
Figures matrix_entropies(const Bench& bench);
Figures causal_scores(const Bench& bench);
Figures permutation_scores(const Bench& bench);
Figures pruning_losses(const Bench& bench);
Figures logit_lens(const Bench& bench);
Figures routing_weights(const Bench& bench);
Figures mixing_ranks(const Bench& bench);
Figures unit_use(const Bench& bench);

// Every state of the intact model on a window.
std::vector<Values> all_states(Walk& walk, const Passage& passage);

// The scores of pairs, and their summary.
Figures with_share(const Bench& bench, Figure scores);

}  // namespace cinch::tools::depth
