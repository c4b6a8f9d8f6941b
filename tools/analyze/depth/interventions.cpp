// The analyses that skip or swap layers. Each changed pass follows the intact one as far as the two agree.
#include <algorithm>
#include <numeric>

#include "tools/analyze/depth/analyses.h"

namespace cinch::tools::depth {
namespace {

struct Update {
  const Values& before;
  const Values& after;
};

// The sum over tokens of how far `changed` is from `intact`, over the length of `intact`.
double relative_change(const Update& intact, const Update& changed) {
  constexpr double kLeastLength = 1e-8;
  const int64_t cols = intact.before.cols;
  std::vector<double> ratios(intact.before.rows);
#pragma omp parallel for
  for (int64_t t = 0; t < intact.before.rows; ++t) {
    double length = 0;
    double distance = 0;
#pragma omp simd reduction(+ : length, distance)
    for (int64_t i = t * cols; i < (t + 1) * cols; ++i) {
      const double step = static_cast<double>(intact.after.all[i]) - intact.before.all[i];
      const double apart = static_cast<double>(changed.after.all[i]) - changed.before.all[i] - step;
      length += step * step;
      distance += apart * apart;
    }
    ratios[t] = std::sqrt(distance) / std::max(std::sqrt(length), kLeastLength);
  }
  return std::accumulate(ratios.begin(), ratios.end(), 0.0);
}

// The mean loss after each surgery, and last that of the intact model. They must be in the order of their first layers.
std::vector<double> losses_after(const Bench& bench, const std::vector<model::Intervention>& surgeries) {
  Figure sums = Figure::list("", std::ssize(surgeries) + 1);
  Walk intact(bench.runner);
  Walk changed(bench.runner);
  for (int64_t window = 0; window < bench.windows; ++window) {
    intact.start(bench.window(window));
    for (size_t i = 0; i < surgeries.size(); ++i) {
      while (intact.cut() < std::max(surgeries[i].skipped, surgeries[i].first)) intact.pass_layer();
      changed.follow(intact, surgeries[i]);
      changed.pass_rest();
      sums.values[i] += changed.summed_loss();
    }
    intact.pass_rest();
    sums.values.back() += intact.summed_loss();
  }
  return sums.over(static_cast<double>(bench.targets)).values;
}

}  // namespace

Figures causal_scores(const Bench& bench) {
  Figure sums = Figure::triangle("matrix", bench.layers(), 1);
  Walk intact(bench.runner);
  Walk changed(bench.runner);
  for (int64_t window = 0; window < bench.windows; ++window) {
    const Passage passage = bench.window(window);
    const std::vector<Values> states = all_states(intact, passage);
    intact.start(passage);
    for (int64_t skipped = 0; skipped + 1 < bench.layers(); ++skipped) {
      if (skipped > 0) intact.pass_layer();
      changed.follow(intact, {.skipped = skipped});
      changed.pass_layer();
      Values before = changed.state();
      for (int64_t layer = skipped + 1; layer < bench.layers(); ++layer) {
        changed.pass_layer();
        Values after = changed.state();
        sums.at(skipped, layer) += relative_change({states[layer], states[layer + 1]}, {before, after});
        before = std::move(after);
      }
    }
  }
  return with_share(bench, sums.over(bench.tokens()));
}

Figures permutation_scores(const Bench& bench) {
  const int64_t layers = bench.layers();
  std::vector<model::Intervention> swaps;
  for (int64_t first = 0; first < layers; ++first) {
    for (int64_t second = first + 1; second < layers; ++second) {
      if (model::can_swap(bench.model(), first, second)) swaps.push_back({.first = first, .second = second});
    }
  }
  const std::vector<double> losses = losses_after(bench, swaps);
  Figure scores = Figure::triangle("matrix", layers, layers);
  for (size_t i = 0; i < swaps.size(); ++i) {
    scores.at(swaps[i].first, swaps[i].second) = std::abs(losses[i] - losses.back()) / losses.back();
  }
  Figures figures = with_share(bench, std::move(scores));
  figures.push_back(Figure::number("loss", losses.back()));
  return figures;
}

Figures pruning_losses(const Bench& bench) {
  std::vector<model::Intervention> skips(bench.layers());
  for (int64_t layer = 0; layer < bench.layers(); ++layer) skips[layer].skipped = layer;
  const std::vector<double> losses = losses_after(bench, skips);
  Figure increase = Figure::list("increase", bench.layers());
  for (int64_t layer = 0; layer < bench.layers(); ++layer) increase.values[layer] = losses[layer] - losses.back();
  return {increase, Figure::number("loss", losses.back())};
}

}  // namespace cinch::tools::depth
