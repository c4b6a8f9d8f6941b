#include "io/data/mix.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

namespace cinch::io {
namespace {

// count * part / whole, rounded to the nearest. With `whole` near 2^31, no product overflows.
int64_t portion(int64_t count, int64_t part, int64_t whole) {
  return count / whole * part + (count % whole * part + whole / 2) / whole;
}

using Bound = std::vector<int64_t>::const_iterator;

// Of the bounds between these two, the nearest to the middle.
Bound cut_between(Bound first, Bound last) {
  const int64_t middle = (*first + *last) / 2;
  const auto cut = std::lower_bound(first + 1, last - 1, middle);
  return cut - 1 > first && middle - *(cut - 1) < *cut - middle ? cut - 1 : cut;
}

// Bresenham's line algorithm, applied down a weight-balanced binary tree of the sources. Of a node's first n positions,
// its left child gets its portion, which is off by at most a half. A source inherits only its share of the errors above
// it, and cuts near the middle of the weight make those shares shrink quickly.
// The walk leads to `source`, or without one to the source that gets `position`.
Mix::Draw descend(const std::vector<int64_t>& bounds, int64_t position, std::optional<size_t> source) {
  auto first = bounds.begin();
  auto last = bounds.end() - 1;
  while (last - first > 1) {
    const auto cut = cut_between(first, last);
    const int64_t before = portion(position, *cut - *first, *last - *first);
    const bool is_left =
        source ? bounds[*source] < *cut : portion(position + 1, *cut - *first, *last - *first) > before;
    position = is_left ? before : position - before;
    (is_left ? last : first) = cut;
  }
  return {static_cast<size_t>(first - bounds.begin()), position};
}

}  // namespace

Mix::Mix(std::span<const double> weights) : bounds_{0} {
  const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
  bounds_.reserve(weights.size() + 1);
  for (const double weight : weights) {
    bounds_.push_back(bounds_.back() + std::max<int64_t>(1, std::llround(weight / sum * 0x1p31)));
  }
}

Mix::Draw Mix::at(int64_t position) const { return descend(bounds_, position, std::nullopt); }

int64_t Mix::drawn(size_t source, int64_t position) const { return descend(bounds_, position, source).index; }

}  // namespace cinch::io
