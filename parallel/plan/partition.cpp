#include "parallel/plan/partition.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace cinch::parallel {
namespace {

// Loads are differences of sums, so equal ones may differ by rounding.
constexpr double kRounding = 1 + 1e-12;

using Score = std::pair<double, double>;
constexpr Score kImpossible{INFINITY, INFINITY};

int items_of(const Chain& chain) { return static_cast<int>(chain.stages.front().load.size()) - 1; }

// What a run receives, kept up to date as it grows towards the start of the chain.
class Traffic {
 public:
  explicit Traffic(const Chain& chain) : bypass_(chain.bypass), leaving_(items_of(chain)), arriving_(items_of(chain)) {
    for (const Chain::Flow& flow : chain.flows) {
      leaving_[flow.from].push_back(flow);
      arriving_[flow.to] += flow.values;
    }
    double crossing = 0;
    for (int item = 0; item < items_of(chain); ++item) {
      crossing_.push_back(crossing);
      crossing -= arriving_[item];
      for (const Chain::Flow& flow : leaving_[item]) crossing += flow.values;
    }
  }

  // From what the run that starts one item later receives.
  double received(int start, int end, double later) const {
    if (!bypass_) return crossing_[start];
    for (const Chain::Flow& flow : leaving_[start]) later -= flow.to < end ? flow.values : 0;
    return later + arriving_[start];
  }

 private:
  bool bypass_;
  std::vector<std::vector<Chain::Flow>> leaving_;
  std::vector<double> arriving_;
  std::vector<double> crossing_;  // The cut before each item.
};

struct Solution {
  Score score;
  std::vector<int> cuts;
};

// Chain partitioning, by dynamic programming over (stages, items). Without `limit` it minimises the heaviest load; with
// it, the traffic and then the squares of loads that keep to it.
Solution solve(const Chain& chain, const Traffic& traffic, std::optional<double> limit) {
  const int items = items_of(chain);
  std::vector<Score> best(items + 1, kImpossible);  // For the first so many items, on the stages so far.
  best[0] = {};
  std::vector<std::vector<int>> starts;
  for (const Chain::Sums& sums : chain.stages) {
    std::vector<Score> next(items + 1, kImpossible);
    const int before = static_cast<int>(starts.size());
    std::vector<int>& start_of = starts.emplace_back(items + 1);
    for (int end = before + 1; end <= items; ++end) {
      double received = 0;
      for (int start = end - 1; start >= before; --start) {
        const double load = sums.load[end] - sums.load[start];
        if (load > limit.value_or(next[end].first) || sums.bytes[end] - sums.bytes[start] > chain.most_bytes) break;
        if (limit) received = traffic.received(start, end, received);
        if (best[start] == kImpossible) continue;
        const Score score = limit ? Score{best[start].first + received, best[start].second + load * load}
                                  : Score{std::max(best[start].first, load), 0};
        if (score < next[end]) {
          next[end] = score;
          start_of[end] = start;
        }
      }
    }
    best = std::move(next);
  }
  Solution solution{best[items], std::vector<int>(chain.stages.size() - 1)};
  int end = items;
  for (size_t stage = chain.stages.size() - 1; stage > 0; --stage) solution.cuts[stage - 1] = end = starts[stage][end];
  return solution;
}

// The heaviest pipeline rank, and the sum of squares.
Score pipeline_rank_score(const Chain& chain, const std::vector<int>& cuts) {
  std::vector<double> loads(chain.stages.size());
  for (size_t stage = 0; stage < chain.stages.size(); ++stage) {
    const Chain::Sums& sums = chain.stages[stage];
    const int start = stage == 0 ? 0 : cuts[stage - 1];
    const int end = stage == cuts.size() ? items_of(chain) : cuts[stage];
    if (start >= end || sums.bytes[end] - sums.bytes[start] > chain.most_bytes) return kImpossible;
    loads[sums.pipeline_rank] += sums.load[end] - sums.load[start];
  }
  Score score;
  for (const double load : loads) score = {std::max(score.first, load), score.second + load * load};
  return score;
}

}  // namespace

std::optional<std::vector<int>> balanced_cuts(const Chain& chain) {
  ensure(!chain.stages.empty() && std::ssize(chain.stages) <= items_of(chain), "every stage can have an item");
  const Traffic traffic(chain);
  const Score heaviest = solve(chain, traffic, std::nullopt).score;
  if (heaviest == kImpossible) return std::nullopt;
  return solve(chain, traffic, heaviest.first * kRounding).cuts;
}

// A move shifts a run of neighbouring cuts by one item, which passes load along several stages at once.
void balance_pipeline_ranks(const Chain& chain, std::vector<int>& cuts) {
  constexpr size_t kLongestRun = 8;
  Score best = pipeline_rank_score(chain, cuts);
  for (bool improved = true; std::exchange(improved, false);) {
    for (size_t first = 0; first < cuts.size(); ++first) {
      for (const int step : {-1, 1}) {
        std::vector<int> moved = cuts;
        for (size_t last = first; last < std::min(cuts.size(), first + kLongestRun); ++last) {
          moved[last] += step;
          if (const Score score = pipeline_rank_score(chain, moved); score < best) {
            best = score;
            cuts = moved;
            improved = true;
          }
        }
      }
    }
  }
}

std::vector<int64_t> water_fill(const std::vector<Bin>& bins, int64_t count) {
  std::vector<int> open;
  for (int index = 0; index < std::ssize(bins); ++index) {
    if (bins[index].load < INFINITY) open.push_back(index);
  }
  for (;;) {
    double items = static_cast<double>(count);
    double capacity = 0;
    for (const int index : open) {
      items += bins[index].load / bins[index].per_item;
      capacity += 1 / bins[index].per_item;
    }
    const auto wanted = [&](int index) { return (items / capacity - bins[index].load) / bins[index].per_item; };
    const auto quanta = [&](int index) { return wanted(index) / static_cast<double>(bins[index].quantum); };
    const auto least = std::ranges::min_element(open, [&](int a, int b) { return quanta(a) < quanta(b); });
    if (open.size() > 1 && quanta(*least) < 1) {
      open.erase(least);
      continue;
    }
    std::vector<int64_t> amounts(bins.size());
    double due = 0;  // What rounding down leaves over goes on to the next.
    for (const int index : open) {
      const int64_t quantum = bins[index].quantum;
      due += wanted(index);
      amounts[index] = index == open.back() ? count : static_cast<int64_t>(due) / quantum * quantum;
      due -= static_cast<double>(amounts[index]);
      count -= amounts[index];
    }
    return amounts;
  }
}

}  // namespace cinch::parallel
