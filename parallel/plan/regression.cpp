#include "parallel/plan/regression.h"

#include <algorithm>
#include <bit>

namespace cinch::parallel {

// The figures are rough fits to drawn jobs.
Regression::Style Regression::style_of(const Layout& layout, bool for_memory) const {
  const bool is_pipeline = layout.pipeline() > 1;
  const bool is_sharded = layout.shard_weights > 1;
  // Few micro-batches hide only a part of the gradients' reduction, of which a timetable has only a rough idea.
  const bool is_short = layout.replicas > 1 && layout.micro_batches(work_.batch) < 16;
  Style style{0, {0.1, 0.5, 0.05, 0.1}, {0.01, 0.05, 0.005, 0.015}};
  if (is_pipeline) style = {0, {0.5, 0.7, 0.1, 0.1}, {0.05, 0.08, 0.007, 0.015}};
  if (is_pipeline && layout.has_collectives() && work_.machine.on_gpu)
    style = {0, {0.8, 0.8, 0.3, 0.1}, {0.11, 0.1, 0.02, 0.015}};
  if (is_sharded || is_short) style.scales[kSimulation] += 0.2;
  if (is_pipeline && is_short) {
    style.scales[kSimulation] *= 1.6;
    style.noise[kSimulation] += 0.02;
  }
  if (for_memory) style.scales[kTimetable] = style.scales[kSimulation] = 0;
  for (const bool flag : {is_pipeline, layout.has_collectives(), is_sharded, is_short, for_memory})
    style.key = 2 * style.key + (flag ? 1 : 0);
  return style;
}

// A deviation of zero stands for the noise.
Regression::Trait* Regression::trait(const Style& style, double deviation, std::initializer_list<int64_t> key) {
  uint64_t hash = style.key + 1;
  for (const int64_t value : key) hash = std::rotl(hash * 0x9E3779B97F4A7C15, 29) + value;
  const auto [found, is_new] = traits_.try_emplace(hash);
  for (size_t ratio = 0; is_new && ratio < kRatios; ++ratio) {
    const double own = deviation > 0 ? deviation * style.scales.at(ratio) : style.noise.at(ratio);
    found->second.at(ratio).variance = own * own;
  }
  return &found->second;
}

// Each key begins with a number of its own.
Regression::ShapeTraits Regression::shape_traits(const Layout& shape, bool for_memory) {
  const Style style = style_of(shape, for_memory);
  const int64_t tensor = std::ranges::min(shape.tensor);
  return {trait(style, 0.1, {0}),
          trait(style, 0.1, {1, std::lround(std::log2(shape.pipeline())), shape.shard_weights}),
          trait(style, 0.08, {2, tensor, shape.sequence ? 1 : 0}),
          trait(style, 0.06, {3, shape.micro_batch, shape.context}),
          trait(style, 0.04, {4, shape.tensor.front() / tensor, shape.tensor.back() / tensor}),
          trait(style, 0.08, {5, shape.replicas, shape.context, shape.expert, tensor})};
}

Regression::OrderTraits Regression::order_traits(const Layout& layout, bool for_memory, int64_t shape) {
  Style style = style_of(layout, for_memory);
  // Whether messages stall is the luck of the cuts, which evens out over more of them.
  style.noise[kTimetable] /= std::sqrt(layout.chunks);
  const int64_t order = layout.chunks * std::ssize(kScheduleNames) + static_cast<int64_t>(layout.schedule);
  const int64_t in_flight = std::lround(2.0 * layout.in_flight / layout.pipeline());
  return {trait(style, 0.08, {6, order}),
          trait(style, 0.08, {7, order, in_flight}),
          trait(style, 0.04, {8, order, static_cast<int64_t>(layout.spread())}),
          trait(style, 0.06, {9, order, std::lround(std::log2(layout.pipeline())), layout.micro_batch}),
          trait(style, 0.06, {10, shape}),
          trait(style, 0.04, {11, shape, in_flight}),
          trait(style, 0.06, {12, shape, order}),
          trait(style, 0, {13, layout.chunks})};
}

// Each effect takes a share of the surprise that follows its variance. An outlier says little about similar layouts.
void Regression::observe(const ShapeTraits& shape, const OrderTraits& order, Ratio ratio, double logarithm) {
  constexpr double kMostDeviations = 2;
  const Belief expected = sum(shape, ratio) + sum(order, ratio);
  const double surprise =
      std::clamp(logarithm, expected.low(kMostDeviations), expected.low(-kMostDeviations)) - expected.mean;
  for (const std::span<Trait* const> traits :
       {std::span<Trait* const>(shape), std::span<Trait* const>(order).first(order.size() - 1)}) {
    for (Trait* trait : traits) {
      Belief& effect = trait->at(ratio);
      const double share = effect.variance / expected.variance;
      effect = {effect.mean + share * surprise, effect.variance * (1 - share)};
    }
  }
}

}  // namespace cinch::parallel
