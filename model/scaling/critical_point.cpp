#include "model/scaling/critical_point.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/ensure.h"

namespace cinch::model {
namespace {

using std::numbers::pi;

struct Point {
  double value = 0, slope = 0;
};
using Curve = Point (*)(double);

double density(double z) { return std::exp(-z * z / 2) / std::sqrt(2 * pi); }

Point gelu(double z) {
  const double below = std::erfc(-z / std::numbers::sqrt2) / 2;
  return {z * below, below + z * density(z)};
}

Point silu(double z) {
  const double gate = 1 / (1 + std::exp(-z));
  return {z * gate, gate * (1 + z * (1 - gate))};
}

Point hyperbolic(double z) {
  const double value = std::tanh(z);
  return {value, 1 - value * value};
}

Curve smooth_curve(std::string_view activation) {
  if (activation == "gelu") return gelu;
  if (activation == "tanh") return hyperbolic;
  ensure(activation == "silu" || activation == "swiglu", "every activation has its Gaussian averages");
  return silu;
}

// Calls add(z, weight) over 9 standard deviations each way. For smooth curves an even grid is exact to rounding once
// its step is small beside both the standard deviation and the curve's own scale of 1.
template <typename Add>
void integrate(double variance, double most_points, const Add& add) {
  constexpr double kReach = 9;
  const double std_dev = std::sqrt(variance);
  const int half = static_cast<int>(std::fmin(std::max(36.0, 6 * kReach * std_dev), most_points / 2));
  const double step = kReach / half;
  for (int i = -half; i <= half; ++i) add(i * step * std_dev, step * density(i * step));
}

// The root of radial = slope, which for GELU and SiLU is the only one in this range.
double critical_kernel(std::string_view activation) {
  const auto radial_wins = [&](double kernel) {
    const GaussianAverages at = gaussian_averages(activation, kernel);
    return at.radial > at.slope;
  };
  double low = 1;
  double high = 64;
  const bool at_low = radial_wins(low);
  for (int step = 0; step < 50; ++step) {
    const double middle = (low + high) / 2;
    (radial_wins(middle) == at_low ? low : high) = middle;
  }
  return low;
}

}  // namespace

GaussianAverages gaussian_averages(std::string_view activation, double variance) {
  if (is_piecewise_linear(activation)) {
    const double active = activation == "relu" ? 0.5 : 1;
    return {active * variance, 3 * active * variance * variance, active, active};
  }
  const Curve curve = smooth_curve(activation);
  GaussianAverages sums;
  integrate(variance, 48'000, [&](double z, double weight) {
    const auto [value, slope] = curve(z);
    sums.square += weight * value * value;
    sums.fourth += weight * value * value * value * value;
    sums.slope += weight * slope * slope;
    sums.radial += weight * z * value * slope;
  });
  sums.radial = variance > 0 ? sums.radial / variance : sums.slope;
  return sums;
}

double pair_average(std::string_view activation, double variance, double correlation) {
  if (activation == "linear") return variance * correlation;
  if (activation == "relu") {
    return variance * (std::sqrt(1 - correlation * correlation) + correlation * (pi - std::acos(correlation))) /
           (2 * pi);
  }
  // Given the part that they share, the two are independent.
  const Curve curve = smooth_curve(activation);
  double sum = 0;
  integrate(variance * correlation, 400, [&](double shared, double weight) {
    double mean = 0;
    integrate(variance * (1 - correlation), 400,
              [&](double own, double own_weight) { mean += own_weight * curve(shared + own).value; });
    sum += weight * mean * mean;
  });
  return sum;
}

std::optional<CriticalPoint> critical_point(std::string_view activation, double skip) {
  const double rest = 1 - skip * skip;
  if (activation == "swiglu" || rest <= 0) return std::nullopt;
  if (activation == "linear") return CriticalPoint{.weight_variance = rest, .nu = 2};
  if (activation == "relu") return CriticalPoint{.weight_variance = 2 * rest, .nu = 5};
  if (activation == "tanh") return CriticalPoint{.weight_variance = rest, .kernel = 0, .nu = 2.0 / 3};
  const double kernel = critical_kernel(activation);
  const GaussianAverages at = gaussian_averages(activation, kernel);
  return CriticalPoint{.weight_variance = rest / at.slope,
                       .bias_variance = rest * (kernel - at.square / at.slope),
                       .kernel = kernel,
                       .nu = (at.fourth - at.square * at.square) / std::pow(at.slope * kernel, 2)};
}

}  // namespace cinch::model
