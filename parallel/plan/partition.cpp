#include "parallel/plan/partition.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace cinch::parallel {
namespace {

struct Solution {
  double score = 0;
  std::vector<int> cuts;
};

// Dynamic programming over (stages, items): minimises the loads folded by `combine`, with none above `limit`.
Solution solve(std::span<const int64_t> costs, std::span<const int64_t> degrees, double limit,
               double (*combine)(double score, double load)) {
  const int items = static_cast<int>(costs.size());
  std::vector<double> best(items + 1, INFINITY);  // For the first so many items, on the stages so far.
  best[0] = 0;
  std::vector<std::vector<int>> starts;
  for (const int64_t degree : degrees) {
    std::vector<double> next(items + 1, INFINITY);
    std::vector<int>& start_of = starts.emplace_back(items + 1);
    for (int end = 1; end <= items; ++end) {
      int64_t cost = 0;
      for (int start = end - 1; start >= 0; --start) {
        cost += costs[start];
        const double load = static_cast<double>(cost) / static_cast<double>(degree);
        if (load > limit || combine(0, load) >= next[end]) break;
        if (const double score = combine(best[start], load); score < next[end]) {
          next[end] = score;
          start_of[end] = start;
        }
      }
    }
    best = std::move(next);
  }
  Solution solution{best[items], std::vector<int>(degrees.size() - 1)};
  int end = items;
  for (size_t stage = degrees.size() - 1; stage > 0; --stage) solution.cuts[stage - 1] = end = starts[stage][end];
  return solution;
}

}  // namespace

std::vector<int> balanced_cuts(std::span<const int64_t> costs, std::span<const int64_t> degrees) {
  ensure(!degrees.empty() && degrees.size() <= costs.size(), "every stage can have an item");
  const double heaviest =
      solve(costs, degrees, INFINITY, [](double score, double load) { return std::max(score, load); }).score;
  return solve(costs, degrees, heaviest, [](double score, double load) { return score + load * load; }).cuts;
}

}  // namespace cinch::parallel
