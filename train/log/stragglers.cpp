#include "train/log/stragglers.h"

#include <algorithm>

namespace cinch::train {

// Ranks of one group do the same work. Across groups the model's error comes on top, so the bar is higher.
std::vector<std::pair<int, double>> Stragglers::newly_slow(const parallel::Plan& plan, std::span<const double> busy) {
  constexpr double kLeastExcessSeconds = 0.1;
  std::vector<int> pipeline_rank_of;
  for (int pipeline_rank = 0; pipeline_rank < plan.layout.pipeline(); ++pipeline_rank) {
    pipeline_rank_of.insert(pipeline_rank_of.end(), plan.layout.tensor[pipeline_rank], pipeline_rank);
  }
  std::vector<double> paces;
  std::vector<std::vector<double>> by_pipeline_rank(plan.layout.pipeline());
  for (int rank = 0; rank < std::ssize(busy); ++rank) {
    const int pipeline_rank = pipeline_rank_of[plan.rank_in_replica(rank)];
    paces.push_back(busy[rank] / plan.simulation.pipeline_ranks[pipeline_rank].passes);
    by_pipeline_rank[pipeline_rank].push_back(paces.back());
  }
  const auto lower_median = [](std::vector<double> values) {
    std::sort(values.begin(), values.end());
    return values[(values.size() - 1) / 2];
  };
  std::vector<double> usual;
  usual.reserve(by_pipeline_rank.size());
  for (const std::vector<double>& pipeline_rank : by_pipeline_rank)
    usual.push_back(lower_median(pipeline_rank.size() > 1 ? pipeline_rank : paces));

  std::vector<std::pair<int, double>> found;
  for (int rank = 0; rank < std::ssize(busy); ++rank) {
    const int pipeline_rank = pipeline_rank_of[plan.rank_in_replica(rank)];
    const double factor = paces[rank] / usual[pipeline_rank];
    const bool slow = factor > (by_pipeline_rank[pipeline_rank].size() > 1 ? 1.3 : 2) &&
                      busy[rank] * (1 - 1 / factor) > kLeastExcessSeconds;
    if (!slow) slow_.erase(rank);
    if (slow && slow_.insert(rank).second) found.emplace_back(rank, factor);
  }
  return found;
}

}  // namespace cinch::train
