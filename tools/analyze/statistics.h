#pragma once

#include <cmath>
#include <cstdint>
#include <span>

#include "io/file/json.h"

namespace cinch::tools {

// The mean of independent samples, by Welford's algorithm. NaN stands for what is not known.
struct Estimate {
  double mean = NAN;
  double error = NAN;  // One standard error.
  double count = 0;
  double squared_deviations = 0;

  void add(double sample);
};
CINCH_TO_JSON(Estimate, mean, error)

// These sum in doubles.
double dot(std::span<const float> a, std::span<const float> b);
double mean_square(std::span<const float> values);
// Over all pairs of different rows of [T, width].
double mean_cosine(std::span<const float> stream, int64_t width);

// In nats, of the parts scaled to sum to 1. NaN if they are all zero.
double entropy_of(std::span<const double> parts);

// That of a matrix's singular values, raised to `power`. The matrix is given row by row.
double spectral_entropy(std::span<const double> matrix, int64_t rows, double power);

}  // namespace cinch::tools
