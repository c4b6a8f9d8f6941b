// Plain MLPs, after Roberts, Yaida and Hanin. The correlations between ReLU layers are our addition.
#include <numbers>

#include "tools/analyze/criticality/predict.h"

namespace cinch::tools::criticality {
namespace {

// A skip leaves the signs of z in different layers correlated, which the recursion for F omits.
class ReluCorrelations {
 public:
  // Returns what a layer adds to F, where `kept` is the share of its output's variance that is its input's.
  double pass(double kept, double width) {
    double sum = 0;
    for (auto& [fresh, rho] : earlier_) {
      sum += fresh * ((1 + 2 * rho * rho) * std::asin(rho) + 3 * rho * std::sqrt(1 - rho * rho));
      rho *= std::sqrt(kept);
    }
    earlier_.emplace_back(1 - kept, std::sqrt(kept));
    return 2 * (1 - kept) / width * 2 / std::numbers::pi * sum;
  }

 private:
  // For each layer, the share that it added, and the correlation of its input with the present one.
  std::vector<std::pair<double, double>> earlier_;
};

double nu_with_skip(const std::string& activation, double nu, double skip) {
  const double kept = skip * skip;
  if (model::is_piecewise_linear(activation)) return (1 - kept) * ((1 - kept) * nu + 4 * kept);
  return activation == "tanh" || skip == 0 ? nu * (1 - kept * kept) : NAN;
}

}  // namespace

std::vector<Prediction> predict_plain(const Stack& stack) {
  const double kept = stack.model.skip * stack.model.skip;
  const double scale = stack.model.scaling.embedding_mult;
  const bool is_odd = stack.model.activation == "linear" || stack.model.activation == "tanh";
  double kernel = scale * scale * model::variance_of(*stack.rows.front().last_matrix());
  double fluctuation = 0;
  bool is_scale_free = model::is_piecewise_linear(stack.model.activation);
  ReluCorrelations correlations;
  std::vector<Prediction> rows{{.variance = kernel, .least = kernel, .most = kernel, .fluctuation = 0}};
  rows.reserve(stack.rows.size());
  for (const Row& row : std::span(stack.rows).subspan(1)) {
    const auto width = static_cast<double>(row.from);
    const double weight = gain_of(row, Role::PlainWeight);
    const double bias = gain_of(row, Role::PlainBias);
    const model::GaussianAverages at = model::gaussian_averages(stack.model.activation, kernel);
    const double added = bias + weight * at.square;
    const double next = kept * kernel + added;
    const double parallel = kept + weight * at.radial;
    const double fresh =
        (weight * weight * (at.fourth - at.square * at.square) + 4 * kept * (parallel - kept) * kernel * kernel) /
        (width * next * next);
    is_scale_free = is_scale_free && bias == 0;
    if (is_scale_free && kept == 0) {
      fluctuation = (1 + fluctuation) * (1 + fresh) - 1;  // Exact.
    } else {
      fluctuation = fluctuation * std::pow(parallel * kernel / next, 2) + fresh;
    }
    if (kept > 0 && !is_odd) fluctuation += is_scale_free ? correlations.pass(kept * kernel / next, width) : NAN;
    kernel = next;
    rows.push_back({.variance = kernel,
                    .least = kernel,
                    .most = kernel,
                    .least_growth = kernel / rows.front().variance,
                    .most_growth = kernel / rows.front().variance,
                    .added = added,
                    .parallel = parallel,
                    .perpendicular = kept + weight * at.slope,
                    .fluctuation = fluctuation});
  }
  return rows;
}

PlainAdvice advise(const Stack& stack) {
  PlainAdvice advice{.critical = model::critical_point(stack.model.activation, stack.model.skip)};
  const std::optional<model::CriticalPoint> without_skip = model::critical_point(stack.model.activation);
  if (!without_skip) return advice;
  const auto nu_at = [&](double skip) { return nu_with_skip(stack.model.activation, without_skip->nu, skip); };
  const auto best_at = [&](double skip) {
    return 4 / ((20 + 3 * static_cast<double>(stack.model.vocab)) * nu_at(skip));
  };
  if (advice.critical) {
    advice.nu = nu_at(stack.model.skip);
    advice.best_ratio = best_at(stack.model.skip);
  }
  const double ratio = stack.rows.back().inverse_widths;
  if (ratio > best_at(0) && std::isnan(best_at(0.5))) return advice;
  double low = 0;
  double high = 1;
  for (int step = 0; step < 50; ++step) {
    const double middle = (low + high) / 2;
    (ratio > best_at(0) && best_at(middle) < ratio ? low : high) = middle;
  }
  advice.best_skip = low;
  return advice;
}

}  // namespace cinch::tools::criticality
