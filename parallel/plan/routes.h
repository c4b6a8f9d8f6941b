#pragma once

#include <cstdint>
#include <vector>

#include "parallel/plan/stage.h"

namespace cinch::parallel {

struct SliceRange {
  int slice = 0;
  Range cols;

  bool operator==(const SliceRange&) const = default;
};

// All that one stage hands to a later one for a micro-batch. Its gradient returns the same way.
struct Route {
  int from = 0;
  int to = 0;
  std::vector<SliceRange> ranges;

  int64_t values_per_token() const;
};

struct Routing {
  std::vector<Route> routes;
  std::vector<std::vector<SliceRange>> zeroed;  // Per stage: what it reads before anything has written it.
};

// Derives the transfers from the slices that the units declare: a coordinate travels from the last stage that touched
// it to the next that reads it. Without `bypass`, it goes through every stage between.
Routing derive_routes(const std::vector<Stage>& stages, bool bypass);

}  // namespace cinch::parallel
