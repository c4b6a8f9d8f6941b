#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <vector>

#include "core/box.h"

namespace cinch::io {

// Finds where a run's loss has left the lowest level that it had reached, at once or by creeping up. The level is a
// running median, so that a hard batch does not count.
class BlowUps {
 public:
  // In the order of the steps. A loss that is not finite is given as infinity.
  void add(int64_t step, double loss);

  // Each from the last step before the rise to the step that recovered, or without an end. A small rise is forgotten
  // once the loss is back.
  const std::vector<Range>& steps() const { return steps_; }

 private:
  static constexpr int64_t kNoEnd = std::numeric_limits<int64_t>::max();

  std::deque<double> recent_;
  double lowest_level_ = std::numeric_limits<double>::max();
  double highest_level_ = 0;  // Of the rise under way.
  int64_t last_good_step_ = 0;
  std::vector<Range> steps_;
};

}  // namespace cinch::io
