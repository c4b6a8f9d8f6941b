// The runners-up that a plan is shown with.
#include <algorithm>
#include <cmath>

#include "core/transformed.h"
#include "parallel/plan/search.h"

namespace cinch::parallel {
namespace {

using Grouping = std::tuple<int, int, int, bool, int64_t>;

constexpr size_t kGroupingsShown = 3;
constexpr size_t kCandidatesShown = 5;

Grouping grouping_of(const Layout& layout) {
  return {layout.replicas, layout.context, layout.expert, layout.shard_weights > 1, std::ranges::min(layout.tensor)};
}

}  // namespace

// The best of each of the best groupings, and then other schedules.
std::vector<Candidate> Search::rivals() {
  for (Shape& shape : shapes_) shape.looked_at = -INFINITY;
  for (const double most = spent() + 0.015; spent() < most;) {
    std::map<Grouping, double> scores;
    for (const Candidate& found : found_) {
      double& least = scores.try_emplace(grouping_of(found.layout), INFINITY).first->second;
      least = std::min(least, log_of(score(found)));
    }
    std::vector<double> ranked = transformed(scores, [](const auto& entry) { return entry.second; });
    ranked.resize(std::max(ranked.size(), kGroupingsShown), INFINITY);
    std::ranges::sort(ranked);
    const double to_beat = ranked[kGroupingsShown - 1];
    const auto is_new = [&](const Shape& shape) { return !scores.contains(grouping_of(shape.layout())); };
    const Pick start = best_start(kSober, to_beat, to_beat, is_new);
    const Pick trial = best_trial(kSober, to_beat, std::min(to_beat, start.hope + 0.1),
                                  [&](const Trial& one) { return is_new(*one.shape); });
    if (trial.shape == nullptr && start.shape == nullptr) break;
    if (trial.shape != nullptr) {
      attempt(take(trial), INFINITY);
    } else {
      begin(start, INFINITY);
    }
  }
  for (const Trial& trial : trials_) {
    if (trial.candidate != nullptr) trial.candidate->seconds *= std::exp(trial.belief(Regression::kSimulation).mean);
  }
  std::vector<const Candidate*> ranked = transformed(found_, [](const Candidate& found) { return &found; });
  std::ranges::stable_sort(ranked, {}, [](const Candidate* found) { return score(*found); });
  std::vector chosen{*best_};
  for (const size_t count : {kGroupingsShown, kCandidatesShown}) {
    for (const Candidate* found : ranked) {
      const Layout& layout = found->layout;
      const auto is_like = [&](const Candidate& other) {
        return grouping_of(other.layout) == grouping_of(layout) &&
               (count == kGroupingsShown ||
                (other.layout.schedule == layout.schedule && other.layout.vocab == layout.vocab));
      };
      if (chosen.size() < count && std::ranges::none_of(chosen, is_like)) chosen.push_back(*found);
    }
  }
  return {chosen.begin() + 1, chosen.end()};
}

}  // namespace cinch::parallel
