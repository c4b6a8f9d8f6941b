#include "tools/analyze/criticality/estimate.h"

#include <algorithm>
#include <numeric>

namespace cinch::tools::criticality {
namespace {

// These bound the memory. Beyond, the tokens are evenly spaced ones.
constexpr int64_t kMostGroups = 32;
constexpr int64_t kMostSampledTokens = 256;

// One token's sums: of 1, of the mean over i != j of h_i^2 h_j^2, of the mean of h_i^2, and of the square of that.
enum Sum { kCount, kPairs, kSquares, kSquaredSquares, kSums };

// The mean over the tokens. The square of a mean is too large by its variance, about 2 / (width * count), which can far
// exceed F. Products of different initializations are not.
double fluctuation_of(const std::valarray<double>& sums) {
  double total = 0;
  for (const double* own = std::begin(sums); own != std::end(sums); own += kSums) {
    if (own[kCount] < 2) return NAN;
    total += own[kPairs] * (own[kCount] - 1) / (own[kSquares] * own[kSquares] - own[kSquaredSquares]) - 1;
  }
  return total / (static_cast<double>(sums.size()) / int{kSums});
}

}  // namespace

void Estimate::add(double sample) {
  if (count == 0) mean = 0;
  const double step = sample - mean;
  count += 1;
  mean += step / count;
  squared_deviations += step * (sample - mean);
  if (count > 1) error = std::sqrt(squared_deviations / (count - 1) / count);
}

void Fluctuation::add(std::span<const float> stream, int64_t width) {
  const int64_t all = std::ssize(stream) / width;
  const int64_t tokens = std::min(all, kMostSampledTokens);
  if (draws_ < kMostGroups) groups_.emplace_back(tokens * kSums);
  std::valarray<double>& group = groups_[draws_++ % kMostGroups];
  const auto n = static_cast<double>(width);
  for (int64_t t = 0; t < tokens; ++t) {
    double second = 0;
    double fourth = 0;
    for (const double value : stream.subspan(t * all / tokens * width, width)) {
      second += value * value;
      fourth += (value * value) * (value * value);
    }
    group[std::slice(t * kSums, kSums, 1)] +=
        std::valarray<double>{1, (second * second - fourth) / (n * (n - 1)), second / n, second * second / (n * n)};
  }
}

Estimate Fluctuation::estimate() const {
  if (groups_.empty()) return {};
  std::valarray<double> totals(groups_.front().size());
  for (const std::valarray<double>& group : groups_) totals += group;
  Estimate without_one;
  for (const std::valarray<double>& group : groups_) without_one.add(fluctuation_of(totals - group));
  return {fluctuation_of(totals), without_one.error * static_cast<double>(groups_.size() - 1)};
}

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

}  // namespace cinch::tools::criticality
