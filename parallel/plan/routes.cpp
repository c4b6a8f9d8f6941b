#include "parallel/plan/routes.h"

#include <algorithm>
#include <map>
#include <tuple>

namespace cinch::parallel {
namespace {

constexpr int kUnwritten = -1;

// Sorts disjoint ranges and joins neighbours.
std::vector<SliceRange> merged(std::vector<SliceRange> ranges) {
  std::sort(ranges.begin(), ranges.end(), [](const SliceRange& a, const SliceRange& b) {
    return std::tie(a.slice, a.cols) < std::tie(b.slice, b.cols);
  });
  std::vector<SliceRange> joined;
  for (const SliceRange& range : ranges) {
    if (!joined.empty() && joined.back().slice == range.slice && joined.back().cols.end == range.cols.begin) {
      joined.back().cols.end = range.cols.end;
    } else {
      joined.push_back(range);
    }
  }
  return joined;
}

class Tracker {
 public:
  Tracker(size_t stages, bool bypass) : bypass_(bypass), zeroed_(stages) {}

  void touch(int stage, const model::SliceAccess& access) {
    std::vector<int>& holders = holders_[access.slice];
    if (std::ssize(holders) < access.cols.end) holders.resize(access.cols.end, kUnwritten);
    for (int64_t col = access.cols.begin; col < access.cols.end;) {
      const int holder = holders[col];
      const int64_t begin = col;
      while (col < access.cols.end && holders[col] == holder) holders[col++] = stage;
      if (holder != stage && access.access != model::Access::Create) fetch({access.slice, {begin, col}}, holder, stage);
    }
  }

  Routing finish() {
    Routing routing;
    for (auto& [ends, ranges] : sent_) routing.routes.push_back({ends.first, ends.second, merged(std::move(ranges))});
    for (auto& ranges : zeroed_) routing.zeroed.push_back(merged(std::move(ranges)));
    return routing;
  }

 private:
  void fetch(const SliceRange& range, int from, int to) {
    if (from == kUnwritten) {
      zeroed_[to].push_back(range);
    } else if (bypass_) {
      sent_[{from, to}].push_back(range);
    } else {
      for (int hop = from; hop < to; ++hop) sent_[{hop, hop + 1}].push_back(range);
    }
  }

  bool bypass_;
  std::map<int, std::vector<int>> holders_;  // Per slice and coordinate: the last stage that touched it.
  std::map<std::pair<int, int>, std::vector<SliceRange>> sent_;
  std::vector<std::vector<SliceRange>> zeroed_;
};

}  // namespace

int64_t Route::values_per_token() const {
  int64_t values = 0;
  for (const SliceRange& range : ranges) values += range.cols.size();
  return values;
}

Routing derive_routes(const std::vector<Stage>& stages, bool bypass) {
  Tracker tracker(stages.size(), bypass);
  for (int stage = 0; stage < std::ssize(stages); ++stage) {
    for (const model::Unit& unit : stages[stage].shares.front()) {
      for (const model::SliceAccess& access : unit.slices) tracker.touch(stage, access);
    }
  }
  return tracker.finish();
}

}  // namespace cinch::parallel
