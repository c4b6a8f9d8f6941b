// The analyses that skip or swap layers. Each changed pass follows the intact one as far as the two agree.
#include <algorithm>
#include <numeric>

#include "tools/analyze/depth/analyses.h"

namespace cinch::tools::depth {
namespace {

struct Update {
  const HostMatrix& before;
  const HostMatrix& after;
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
      const double step = static_cast<double>(intact.after.values[i]) - intact.before.values[i];
      const double apart = static_cast<double>(changed.after.values[i]) - changed.before.values[i] - step;
      length += step * step;
      distance += apart * apart;
    }
    ratios[t] = std::sqrt(distance) / std::max(std::sqrt(length), kLeastLength);
  }
  return std::accumulate(ratios.begin(), ratios.end(), 0.0);
}

// The mean loss after each intervention, and last that of the intact model. They must be in the order of their first
// layers.
std::vector<double> losses_after(const Experiment& experiment, const std::vector<model::Intervention>& interventions) {
  Vector sums(std::ssize(interventions) + 1);
  ForwardPass intact(experiment.model);
  ForwardPass changed(experiment.model);
  for (int64_t window = 0; window < experiment.windows; ++window) {
    intact.start(experiment.window(window));
    for (size_t i = 0; i < interventions.size(); ++i) {
      while (intact.cut() < std::max(interventions[i].skipped, interventions[i].first)) intact.run_layer();
      changed.follow(intact, interventions[i]);
      changed.run_rest();
      sums[i] += changed.summed_loss();
    }
    intact.run_rest();
    sums.back() += intact.summed_loss();
  }
  return divided(sums, static_cast<double>(experiment.targets));
}

}  // namespace

io::Json causal_scores(const Experiment& experiment) {
  Matrix sums = upper_triangle(experiment.layers(), 1);
  ForwardPass intact(experiment.model);
  ForwardPass changed(experiment.model);
  for (int64_t window = 0; window < experiment.windows; ++window) {
    const parallel::TokenBatch batch = experiment.window(window);
    const std::vector<HostMatrix> states = all_states(intact, batch);
    intact.start(batch);
    for (int64_t skipped = 0; skipped + 1 < experiment.layers(); ++skipped) {
      if (skipped > 0) intact.run_layer();
      changed.follow(intact, {.skipped = skipped});
      changed.run_layer();
      HostMatrix before = changed.state();
      for (int64_t layer = skipped + 1; layer < experiment.layers(); ++layer) {
        changed.run_layer();
        HostMatrix after = changed.state();
        sums[skipped][layer] += relative_change({states[layer], states[layer + 1]}, {before, after});
        before = std::move(after);
      }
    }
  }
  return with_share(experiment, divided(sums, experiment.tokens()));
}

std::vector<model::Intervention> possible_swaps(const model::ModelSettings& model) {
  std::vector<model::Intervention> swaps;
  for (int64_t first = 0; first < model.layers(); ++first) {
    for (int64_t second = first + 1; second < model.layers(); ++second) {
      if (model::can_swap(model, first, second)) swaps.push_back({.first = first, .second = second});
    }
  }
  return swaps;
}

io::Json permutation_scores(const Experiment& experiment) {
  const std::vector<model::Intervention> swaps = possible_swaps(experiment.model.settings);
  const std::vector<double> losses = losses_after(experiment, swaps);
  Matrix scores = upper_triangle(experiment.layers(), experiment.layers());
  for (size_t i = 0; i < swaps.size(); ++i) {
    scores[swaps[i].first][swaps[i].second] = std::abs(losses[i] - losses.back()) / losses.back();
  }
  io::Json results = with_share(experiment, scores);
  results["loss"] = losses.back();
  return results;
}

io::Json pruning_losses(const Experiment& experiment) {
  std::vector<model::Intervention> skips(experiment.layers());
  for (int64_t layer = 0; layer < experiment.layers(); ++layer) skips[layer].skipped = layer;
  const std::vector<double> losses = losses_after(experiment, skips);
  Vector increase(experiment.layers());
  for (int64_t layer = 0; layer < experiment.layers(); ++layer) increase[layer] = losses[layer] - losses.back();
  return {{"increase", increase}, {"loss", losses.back()}};
}

}  // namespace cinch::tools::depth
