#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

namespace cinch {

// Of an even count it is the lower middle one, since times and losses stray upwards. NaN of none.
inline double median_of(std::vector<double> values) {
  if (values.empty()) return NAN;
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

}  // namespace cinch
