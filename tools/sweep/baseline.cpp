#include "tools/sweep/baseline.h"

#include <algorithm>
#include <boost/math/distributions/students_t.hpp>

#include "core/transformed.h"

namespace cinch::tools {

std::vector<const Configuration*> configurations_with(const Sweep& sweep, const AxisValues& values) {
  std::vector<const Configuration*> found;
  for (const Configuration& one : sweep.configurations) {
    if (std::includes(one.values.begin(), one.values.end(), values.begin(), values.end())) found.push_back(&one);
  }
  return found;
}

std::vector<const Configuration*> baselines_of(const Sweep& sweep) {
  std::vector<const Configuration*> candidates;
  if (!sweep.baseline_values.empty()) candidates = configurations_with(sweep, sweep.baseline_values);
  return transformed(sweep.configurations, [&](const Configuration& one) -> const Configuration* {
    const auto agrees = [&](const AxisValues::value_type& value) {
      const auto own = one.values.find(value.first);
      return own == one.values.end() || own->second == value.second || sweep.baseline_values.contains(value.first);
    };
    const auto found = std::ranges::find_if(
        candidates, [&](const Configuration* candidate) { return std::ranges::all_of(candidate->values, agrees); });
    return found == candidates.end() ? nullptr : *found;
  });
}

std::string Comparison::verdict() const {
  if (std::isnan(margin)) return "";
  return std::abs(difference) <= margin ? "within the spread" : difference < 0 ? "better" : "worse";
}

Comparison compare(const OverSeeds& own, const OverSeeds& other) {
  Comparison comparison{own.loss - other.loss};
  if (std::min(own.seeds, other.seeds) < kFewestSeeds) return comparison;
  comparison.margin = std::max(own.standard_deviation, other.standard_deviation);
  const auto variance_of_mean = [](const OverSeeds& one) { return std::pow(one.standard_deviation, 2) / one.seeds; };
  const double variance = variance_of_mean(own) + variance_of_mean(other);
  if (!std::isnormal(variance)) return comparison;
  // Welch and Satterthwaite's degrees of freedom.
  const auto term = [&](const OverSeeds& one) {
    return std::pow(variance_of_mean(one) / variance, 2) / (one.seeds - 1);
  };
  const double t = quantile(boost::math::students_t(1 / (term(own) + term(other))), 0.975);
  comparison.margin = std::max(comparison.margin, t * std::sqrt(variance));
  return comparison;
}

}  // namespace cinch::tools
