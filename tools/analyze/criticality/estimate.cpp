#include "tools/analyze/criticality/estimate.h"

#include <algorithm>
#include <numeric>

namespace cinch::tools::criticality {
namespace {

// These bound the memory. Beyond, the tokens are evenly spaced ones.
constexpr int64_t kMostGroups = 32;
constexpr int64_t kMostSampledTokens = 256;

}  // namespace

void Mean::add(double sample) {
  const double step = sample - mean_;
  count_ += 1;
  mean_ += step / count_;
  squares_ += step * (sample - mean_);
}

Estimate Mean::estimate() const {
  return {count_ > 0 ? mean_ : NAN, count_ > 1 ? std::sqrt(squares_ / (count_ - 1) / count_) : NAN};
}

void Fluctuation::Sums::add(const Sums& more, double sign) {
  count += sign * more.count;
  pairs += sign * more.pairs;
  squares += sign * more.squares;
  squared_squares += sign * more.squared_squares;
}

// The square of a mean is too large by its variance, about 2 / (width * count), which can far exceed F. Products of
// different initializations are not.
double Fluctuation::Sums::fluctuation() const {
  return count < 2 ? NAN : pairs * (count - 1) / (squares * squares - squared_squares) - 1;
}

void Fluctuation::add(std::span<const float> stream, int64_t width) {
  const int64_t all = std::ssize(stream) / width;
  const int64_t tokens = std::min(all, kMostSampledTokens);
  if (draws_ < kMostGroups) groups_.emplace_back(tokens);
  std::vector<Sums>& group = groups_[draws_++ % kMostGroups];
  const auto n = static_cast<double>(width);
  for (int64_t t = 0; t < tokens; ++t) {
    double second = 0;
    double fourth = 0;
    for (const double value : stream.subspan(t * all / tokens * width, width)) {
      second += value * value;
      fourth += (value * value) * (value * value);
    }
    group[t].add({1, (second * second - fourth) / (n * (n - 1)), second / n, second * second / (n * n)}, 1);
  }
}

Estimate Fluctuation::estimate() const {
  if (groups_.empty()) return {};
  std::vector<Sums> totals(groups_.front().size());
  for (const std::vector<Sums>& group : groups_) {
    for (size_t t = 0; t < totals.size(); ++t) totals[t].add(group[t], 1);
  }
  const auto without = [&](const std::vector<Sums>& group) {
    double sum = 0;
    for (size_t t = 0; t < totals.size(); ++t) {
      Sums rest = totals[t];
      rest.add(group[t], -1);
      sum += rest.fluctuation();
    }
    return sum / static_cast<double>(totals.size());
  };
  Mean partial;
  for (const std::vector<Sums>& group : groups_) partial.add(without(group));
  return {without(std::vector<Sums>(totals.size())),
          partial.estimate().error * static_cast<double>(groups_.size() - 1)};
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
