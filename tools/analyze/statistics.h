#pragma once

#include <cstdint>
#include <span>

// How evenly a whole is divided.
namespace cinch::tools::depth {

// In nats, of the parts scaled to sum to 1. NaN if they are all zero.
double entropy_of(std::span<const double> parts);

// That of a matrix's singular values, raised to `power`. The matrix is given row by row.
double spectral_entropy(std::span<const double> matrix, int64_t rows, double power);

}  // namespace cinch::tools::depth
