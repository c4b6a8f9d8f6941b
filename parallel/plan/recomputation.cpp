#include "parallel/plan/recomputation.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <tuple>

namespace cinch::parallel {
namespace {

// What a stage gains and loses by the level after this one.
struct Trade {
  double bytes = 0;  // For each micro-batch.
  double seconds = 0;
};

Trade trade_of(const Arrangement& arrangement, const Stage& stage, model::Recompute level, CostCache& costs) {
  const auto cost_at = [&](model::Recompute own) {
    const std::vector<CostCache::Entry>& entries =
        costs.on(arrangement.cluster.kind_of(stage.pipeline_rank))
            .entries(costs.work().placement(arrangement.layout, stage.pipeline_rank, own));
    Cost cost;
    for (int64_t item = stage.positions.begin + 1; item <= stage.positions.end; ++item) cost += entries[item].cost;
    return cost;
  };
  const Cost now = cost_at(level);
  const Cost then = cost_at(more_than(level));
  return {now.kept - then.kept, std::max(then.seconds[kBackward] - now.seconds[kBackward], 1e-12)};
}

}  // namespace

// Each pipeline rank goes as far as it should need to, first where that frees most for its time.
std::vector<Recomputation> more_recomputation(const Arrangement& arrangement, const Timetable& timetable,
                                              const std::vector<double>& excess, CostCache& costs) {
  const Layout& layout = arrangement.layout;
  const std::vector<double> loads = arrangement.loads();
  const double load = std::accumulate(loads.begin(), loads.end(), 0.0);
  Recomputation needed{layout.recompute};
  for (int pipeline_rank = 0; pipeline_rank < layout.pipeline(); ++pipeline_rank) {
    double left = excess[pipeline_rank];
    while (left > 0) {
      std::optional<std::tuple<double, double, int, double>> best;  // Bytes per second, bytes, the stage, seconds.
      for (size_t index = 0; index < arrangement.stages.size(); ++index) {
        const Stage& stage = arrangement.stages[index];
        const model::Recompute level = needed.levels[stage.number];
        if (stage.kind != Stage::Kind::Layers || stage.pipeline_rank != pipeline_rank ||
            level == model::Recompute::Full)
          continue;
        const auto [bytes, seconds] = trade_of(arrangement, stage, level, costs);
        const double freed = bytes * timetable.most_in_flight[index];
        best = std::max(best, std::optional(std::tuple(std::min(freed, left) / seconds, freed, stage.number, seconds)));
      }
      if (!best) break;
      const auto [rate, freed, number, seconds] = *best;
      needed.levels[number] = more_than(needed.levels[number]);
      needed.slowdown += seconds / load;
      left -= freed;
    }
    needed.fullness = std::max(needed.fullness, 1 + left / arrangement.cluster.memory[pipeline_rank]);
  }
  if (needed.levels == layout.recompute) return {};

  // Cuts for stages that recompute unequally may balance worse than if all did as much.
  const auto is_uniform = [](const std::vector<model::Recompute>& levels) {
    return std::ranges::min(levels) == std::ranges::max(levels);
  };
  if (!is_uniform(layout.recompute) || is_uniform(needed.levels)) return {needed};
  Recomputation uniform{std::vector(layout.stages(), more_than(std::ranges::min(needed.levels))), 1, needed.fullness};
  for (const Stage& stage : arrangement.stages) {
    if (stage.kind == Stage::Kind::Layers)
      uniform.slowdown += trade_of(arrangement, stage, layout.recompute[0], costs).seconds / load;
  }
  uniform.slowdown = std::max(uniform.slowdown, needed.slowdown);
  return {needed, uniform};
}

}  // namespace cinch::parallel
