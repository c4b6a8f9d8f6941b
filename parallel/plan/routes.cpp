#include "parallel/plan/routes.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

namespace cinch::parallel {
namespace {

constexpr int kUnwritten = -1;

// Sorts disjoint ranges and joins neighbours.
std::vector<SliceRange> merged(std::vector<SliceRange> ranges) {
  std::ranges::sort(ranges, {}, [](const SliceRange& range) { return std::pair(range.slice, range.cols); });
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
    dtypes_[access.slice] = access.dtype;
    if (access.split.period > 0) split_.insert(access.slice);
    if (access.access == Access::Contribute) return terms_[access.slice].push_back({stage, access.cols});
    for (const auto& [from, cols] : std::exchange(terms_[access.slice], {})) {
      ensure(access.cols.contains(cols), "a sum is taken whole");
      send(Route::Kind::Term, from, stage, {access.slice, cols});
    }
    std::map<int64_t, int>& holders = holders_.try_emplace(access.slice, Holders{{0, kUnwritten}}).first->second;
    for (const int64_t edge : {access.cols.begin, access.cols.end}) {
      holders.try_emplace(edge, std::prev(holders.upper_bound(edge))->second);
    }
    for (auto run = holders.find(access.cols.begin); run->first < access.cols.end; ++run) {
      const SliceRange range{access.slice, {run->first, std::next(run)->first}};
      if (access.access == Access::SharedRead) {
        send(Route::Kind::ReadOnly, run->second, stage, range);
      } else if (const int from = std::exchange(run->second, stage); from != stage && access.access != Access::Create) {
        fetch(range, from, stage);
      }
    }
  }

  RouteTable finish() {
    RouteTable routing;
    for (auto& [key, ranges] : sent_) {
      const auto& [kind, from, to, statistics, split_slice] = key;
      const device::DType dtype = dtypes_.at(ranges.front().slice);
      routing.routes.push_back({kind, from, to, statistics, split_slice >= 0, merged(std::move(ranges)), dtype});
    }
    for (auto& ranges : zeroed_) routing.zeroed.push_back(merged(std::move(ranges)));
    return routing;
  }

 private:
  using Access = model::Access;
  using Holders = std::map<int64_t, int>;  // From each coordinate up to the next: the last stage that touched them.

  void send(Route::Kind kind, int from, int to, const SliceRange& range) {
    ensure(from != kUnwritten && from < to, "values travel forward, from a stage that has them");
    sent_[{kind, from, to, model::holds_statistics(range.slice), split_.contains(range.slice) ? range.slice : -1}]
        .push_back(range);
  }

  void fetch(const SliceRange& range, int from, int to) {
    if (from == kUnwritten) {
      zeroed_[to].push_back(range);
    } else if (bypass_) {
      send(Route::Kind::Move, from, to, range);
    } else {
      for (int hop = from; hop < to; ++hop) send(Route::Kind::Move, hop, hop + 1, range);
    }
  }

  bool bypass_;
  std::set<int> split_;
  std::map<int, device::DType> dtypes_;                      // Per slice. Those that share a route have one.
  std::map<int, Holders> holders_;                           // Per slice.
  std::map<int, std::vector<std::pair<int, Range>>> terms_;  // Per slice: contributions that await their sum.
  std::map<std::tuple<Route::Kind, int, int, bool, int>, std::vector<SliceRange>> sent_;
  std::vector<std::vector<SliceRange>> zeroed_;
};

}  // namespace

int64_t Route::values_per_token() const {
  int64_t values = 0;
  for (const SliceRange& range : ranges) values += range.cols.size();
  return values;
}

RouteTable derive_routes(const std::vector<std::vector<model::SliceAccess>>& stages, bool bypass) {
  Tracker tracker(stages.size(), bypass);
  for (int stage = 0; stage < std::ssize(stages); ++stage) {
    for (const model::SliceAccess& access : stages[stage]) tracker.touch(stage, access);
  }
  return tracker.finish();
}

}  // namespace cinch::parallel
