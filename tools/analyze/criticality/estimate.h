#pragma once

#include <cmath>
#include <cstdint>
#include <span>
#include <valarray>
#include <vector>

#include "io/file/json.h"

namespace cinch::tools::criticality {

// The mean of independent samples, by Welford's algorithm. NaN stands for what is not known.
struct Estimate {
  double mean = NAN;
  double error = NAN;  // One standard error.
  double count = 0;
  double squared_deviations = 0;

  void add(double sample);
};
CINCH_TO_JSON(Estimate, mean, error)

// F: the covariance over initializations of the squares of two coordinates of a token, over the square of their mean.
class Fluctuation {
 public:
  // One initialization's stream, [T, width].
  void add(std::span<const float> stream, int64_t width);
  // The error is a jackknife's, over groups of initializations.
  Estimate estimate() const;

 private:
  std::vector<std::valarray<double>> groups_;  // Of each, some sums over its initializations, token by token.
  int64_t draws_ = 0;
};

// Over all pairs of different rows of [T, width].
double mean_cosine(std::span<const float> stream, int64_t width);

}  // namespace cinch::tools::criticality
