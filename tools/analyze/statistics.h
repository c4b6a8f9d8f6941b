#pragma once

#include <cstdint>
#include <span>

namespace cinch::tools {

// These sum in doubles.
double dot(std::span<const float> a, std::span<const float> b);
double mean_square(std::span<const float> values);

// In nats, of the parts scaled to sum to 1. NaN if they are all zero.
double entropy_of(std::span<const double> parts);

// That of a matrix's singular values, raised to `power`. The matrix is given row by row.
double spectral_entropy(std::span<const double> matrix, int64_t rows, double power);

}  // namespace cinch::tools
