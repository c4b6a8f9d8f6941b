#include "tools/analyze/depth/analyses.h"

#include <algorithm>

#include "core/text.h"

namespace cinch::tools::depth {
namespace {

void collect_finite(const io::Json& value, Vector& finite) {
  if (value.is_array()) {
    for (const io::Json& element : value) collect_finite(element, finite);
  } else if (std::isfinite(value.get<double>())) {
    finite.push_back(value.get<double>());
  }
}

std::string range_of(const io::Json& value) {
  Vector finite;
  collect_finite(value, finite);
  if (finite.empty()) return "undefined";
  if (value.is_number()) return fmt::format("{:.4g}", finite[0]);
  const auto [least, most] = std::ranges::minmax(finite);
  return fmt::format("{:.3g} to {:.3g}", least, most);
}

}  // namespace

std::string summary_of(const io::Json& results) {
  std::vector<std::string> parts;
  for (const auto& [key, value] : results.items()) {
    if (key == "first" || key == "threshold") continue;
    parts.push_back((key == "matrix" ? "pairs" : key) + " " + range_of(value));
    if (key == "share") parts.back() += fmt::format(" (of late pairs, above {})", results["threshold"].get<double>());
  }
  return join(parts, ", ");
}

Matrix upper_triangle(int64_t size, int64_t gap) {
  Matrix matrix(size, Vector(size));
  for (int64_t row = 0; row < size; ++row) std::fill_n(matrix[row].begin(), std::min(size, row + gap), NAN);
  return matrix;
}

Vector divided(Vector sums, double divisor) {
  for (double& sum : sums) sum /= divisor;
  return sums;
}

Matrix divided(Matrix sums, double divisor) {
  for (Vector& row : sums) row = divided(std::move(row), divisor);
  return sums;
}

io::Json with_share(const Experiment& experiment, const Matrix& scores) {
  const int64_t first = ceil_div(experiment.layers(), 4);
  double pairs = 0;
  double above = 0;
  for (int64_t row = first; row < std::ssize(scores); ++row) {
    for (const double score : std::span(scores[row]).subspan(row + 1)) {
      pairs += std::isnan(score) ? 0 : 1;
      above += score > experiment.threshold ? 1 : 0;
    }
  }
  const double share = pairs > 0 ? above / pairs : NAN;
  return {{"matrix", scores}, {"threshold", experiment.threshold}, {"share", share}, {"first", first}};
}

}  // namespace cinch::tools::depth
