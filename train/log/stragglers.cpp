#include "train/log/stragglers.h"

#include <algorithm>

namespace cinch::train {

// Ranks of one group do the same work. Across groups the model's error comes on top, so the bar is higher.
std::vector<std::pair<int, double>> Stragglers::newly_slow(const parallel::Plan& plan, std::span<const double> busy) {
  constexpr double kLeastExcessSeconds = 0.1;
  std::vector<int> group_of_place;
  for (int group = 0; group < plan.layout.pipeline(); ++group) {
    group_of_place.insert(group_of_place.end(), plan.layout.tensor[group], group);
  }
  std::vector<double> paces;
  std::vector<std::vector<double>> by_group(plan.layout.pipeline());
  for (int rank = 0; rank < std::ssize(busy); ++rank) {
    const int group = group_of_place[plan.rank_in_replica(rank)];
    paces.push_back(busy[rank] / plan.simulation.groups[group].passes);
    by_group[group].push_back(paces.back());
  }
  const auto lower_median = [](std::vector<double> values) {
    std::sort(values.begin(), values.end());
    return values[(values.size() - 1) / 2];
  };
  std::vector<double> usual;
  usual.reserve(by_group.size());
  for (const std::vector<double>& group : by_group) usual.push_back(lower_median(group.size() > 1 ? group : paces));

  std::vector<std::pair<int, double>> found;
  for (int rank = 0; rank < std::ssize(busy); ++rank) {
    const int group = group_of_place[plan.rank_in_replica(rank)];
    const double factor = paces[rank] / usual[group];
    const bool slow =
        factor > (by_group[group].size() > 1 ? 1.3 : 2) && busy[rank] * (1 - 1 / factor) > kLeastExcessSeconds;
    if (!slow) slow_.erase(rank);
    if (slow && slow_.insert(rank).second) found.emplace_back(rank, factor);
  }
  return found;
}

}  // namespace cinch::train
