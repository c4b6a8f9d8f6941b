#include "tools/analyze/depth/analyses.h"

#include <algorithm>

namespace cinch::tools::depth {

Figure Figure::triangle(std::string key, int64_t size, int64_t gap) {
  Figure figure = matrix(std::move(key), size, size);
  for (int64_t row = 0; row < size; ++row) std::fill_n(&figure.at(row, 0), std::min(size, row + gap), NAN);
  return figure;
}

Figure Figure::over(double divisor) const {
  Figure figure = *this;
  for (double& value : figure.values) value /= divisor;
  return figure;
}

Figures with_share(const Bench& bench, Figure scores) {
  const int64_t first = ceil_div(bench.layers(), 4);
  double pairs = 0;
  double above = 0;
  for (int64_t row = first; row < scores.dims[0]; ++row) {
    for (int64_t col = row + 1; col < scores.dims[1]; ++col) {
      pairs += std::isnan(scores.at(row, col)) ? 0 : 1;
      above += scores.at(row, col) > bench.threshold ? 1 : 0;
    }
  }
  return {std::move(scores), Figure::number("threshold", bench.threshold),
          Figure::number("share", pairs > 0 ? above / pairs : NAN),
          Figure::number("first", static_cast<double>(first))};
}

}  // namespace cinch::tools::depth
