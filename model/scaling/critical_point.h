#pragma once

#include <optional>
#include <string_view>

// An activation f under Gaussian inputs, after Roberts, Yaida and Hanin (arXiv 2106.10165). Activations go by their
// names in model.activation, and swiglu stands for its gate's SiLU.
namespace cinch::model {

// Means over z ~ N(0, K).
struct GaussianAverages {
  double square = 0;  // f^2
  double fourth = 0;  // f^4
  double slope = 0;   // f'^2
  double radial = 0;  // z f f' / K, which is the derivative of `square` by K
};

GaussianAverages gaussian_averages(std::string_view activation, double variance);

// The mean of f(z) f(z'), where both have this variance, and a correlation from 0 to 1.
double pair_average(std::string_view activation, double variance, double correlation);

// Whether f(a z) = a f(z) for all a > 0.
inline bool is_piecewise_linear(std::string_view activation) { return activation == "relu" || activation == "linear"; }

// Where z' = skip * z + b + W f(z) neither grows nor shrinks a change of z, along it or across it.
struct CriticalPoint {
  double weight_variance = 0;    // C_W: times the fan-in.
  double bias_variance = 0;      // C_b
  std::optional<double> kernel;  // K*, the mean square of z there. Nothing if any will do.
  double nu = 0;                 // Without a skip, a layer of width n adds nu / n to the fluctuation.
};

// Nothing for a gated activation, or a skip of 1 or more.
std::optional<CriticalPoint> critical_point(std::string_view activation, double skip = 0);

}  // namespace cinch::model
