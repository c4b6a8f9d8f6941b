#include "tools/analyze/statistics.h"

// Callers already run one matrix on each thread.
#define EIGEN_DONT_PARALLELIZE
#include <Eigen/Eigenvalues>
#include <algorithm>
#include <numeric>
#include <vector>

namespace cinch::tools {

void Estimate::add(double sample) {
  if (count == 0) mean = 0;
  const double step = sample - mean;
  count += 1;
  mean += step / count;
  squared_deviations += step * (sample - mean);
  if (count > 1) error = std::sqrt(squared_deviations / (count - 1) / count);
}

double dot(std::span<const float> a, std::span<const float> b) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t i = 0; i < a.size(); ++i) sum += static_cast<double>(a[i]) * b[i];
  return sum;
}

double mean_square(std::span<const float> values) { return dot(values, values) / static_cast<double>(values.size()); }

double mean_cosine(std::span<const float> stream, int64_t width) {
  std::vector<double> sum(width);
  double count = 0;
  for (; !stream.empty(); stream = stream.subspan(width)) {
    double square = 0;
    for (const double value : stream.first(width)) square += value * value;
    if (square == 0) continue;
    const double scale = 1 / std::sqrt(square);
    for (int64_t i = 0; i < width; ++i) sum[i] += scale * stream[i];
    count += 1;
  }
  return count < 2 ? NAN
                   : (std::inner_product(sum.begin(), sum.end(), sum.begin(), 0.0) - count) / (count * (count - 1));
}

double entropy_of(std::span<const double> parts) {
  const double whole = std::accumulate(parts.begin(), parts.end(), 0.0);
  if (!std::isfinite(whole) || whole <= 0) return NAN;
  double entropy = 0;
  for (const double part : parts) entropy -= part > 0 ? part / whole * std::log(part / whole) : 0;
  return entropy;
}

// From the eigenvalues of the smaller Gram matrix. In doubles, they give singular values to 1e-8 of the largest.
double spectral_entropy(std::span<const double> matrix, int64_t rows, double power) {
  const int64_t cols = std::ssize(matrix) / rows;
  Eigen::MatrixXd wide = Eigen::Map<const Eigen::MatrixXd>(matrix.data(), cols, rows);
  if (!wide.allFinite()) return NAN;
  if (cols > rows) wide = wide.transpose().eval();
  Eigen::MatrixXd gram = Eigen::MatrixXd::Zero(wide.rows(), wide.rows());
  gram.selfadjointView<Eigen::Lower>().rankUpdate(wide);
  const Eigen::SelfAdjointEigenSolver<Eigen::MatrixXd> solver(gram, Eigen::EigenvaluesOnly);
  if (solver.info() != Eigen::Success) return NAN;
  std::vector<double> parts(gram.rows());
  for (int64_t i = 0; i < gram.rows(); ++i) parts[i] = std::pow(std::max(solver.eigenvalues()[i], 0.0), power / 2);
  return entropy_of(parts);
}

}  // namespace cinch::tools
