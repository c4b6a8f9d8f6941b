#include "parallel/plan/fit.h"

#include <algorithm>

namespace cinch::parallel {

// Least squares with each error weighed by one over its time, so that short ops count without noise in them ruling.
// Coordinate descent keeps the three from going negative.
Work fit_seconds(std::span<const Timing> timings) {
  constexpr int kSweeps = 20000;
  std::array<std::array<double, 3>, 3> products{};
  std::array<double, 3> totals{};
  double seconds = 0;
  for (const Timing& timing : timings) {
    const std::array amounts{timing.work.calls, timing.work.flops, timing.work.bytes};
    seconds += std::max(timing.seconds, 1e-9);
    for (size_t i = 0; i < 3; ++i) {
      totals.at(i) += amounts.at(i);
      for (size_t j = 0; j < 3; ++j)
        products.at(i).at(j) += amounts.at(i) * amounts.at(j) / std::max(timing.seconds, 1e-9);
    }
  }
  std::array<double, 3> rates{};
  for (int sweep = 0; sweep < kSweeps; ++sweep) {
    for (size_t i = 0; i < 3; ++i) {
      if (totals.at(i) == 0) continue;
      double error = totals.at(i);
      for (size_t j = 0; j < 3; ++j) error -= products.at(i).at(j) * rates.at(j);
      rates.at(i) = std::max(0.0, rates.at(i) + error / products.at(i).at(i));
    }
  }
  const double scale = seconds / Work{rates[0], rates[1], rates[2]}.dot({totals[0], totals[1], totals[2]});
  return {rates[0] * scale, rates[1] * scale, rates[2] * scale};
}

}  // namespace cinch::parallel
