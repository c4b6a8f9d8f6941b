#pragma once

#include <cstdint>
#include <span>
#include <tuple>
#include <vector>

namespace cinch::io {

// Interleaves weighted sources evenly, by Bresenham's line algorithm. It keeps no state, so any position is found at
// once. Stored runs rely on the order.
class Mix {
 public:
  // Only the weights' ratios matter, to one part in 2^31. Without weights, source 0 gets every position.
  explicit Mix(std::span<const double> weights = {});

  struct Draw {
    size_t source = 0;
    int64_t index = 0;  // How many of the positions before went to that source.
  };
  Draw at(int64_t position) const;
  // How many of the positions before this one went to a source.
  int64_t drawn(size_t source, int64_t position) const;

  // The sum of the weights before each source, and then of all, as whole numbers.
  std::span<const int64_t> bounds() const { return bounds_; }
  auto fields() { return std::tie(bounds_); }

 private:
  std::vector<int64_t> bounds_;
};

}  // namespace cinch::io
