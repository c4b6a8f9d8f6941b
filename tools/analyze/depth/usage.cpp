// The analyses of what half layers show of their insides: routes, and the MLP's units.
#include <algorithm>
#include <numeric>

#include "tools/analyze/depth/analyses.h"
#include "tools/analyze/statistics.h"

namespace cinch::tools::depth {
namespace {

// The size of an even division with the same entropy, as a share of the parts.
double evenness_of(std::span<const double> parts) {
  return std::exp(entropy_of(parts)) / static_cast<double>(parts.size());
}

double sum_of(std::span<const double> values) { return std::accumulate(values.begin(), values.end(), 0.0); }

// product = step * product, scaled to keep long products in range. Both are [size, size].
void multiply(std::span<const float> step, int64_t size, std::vector<double>& product) {
  const std::vector<double> before = std::exchange(product, std::vector<double>(size * size));
  double largest = 0;
  for (int64_t i = 0; i < size * size; ++i) {
    for (int64_t k = 0; k < size; ++k) product[i] += step[i / size * size + k] * before[k * size + i % size];
    largest = std::max(largest, std::abs(product[i]));
  }
  for (double& value : product) value /= largest;
}

// Adds each token's ranks of the products that begin with matrices[first].
void add_ranks(const std::vector<Values>& matrices, int64_t first, Figure& sums) {
  const int64_t size = std::llround(std::sqrt(static_cast<double>(matrices[first].cols)));
  for (int64_t t = 0; t < matrices[first].rows; ++t) {
    std::vector<double> product(size * size);
    for (int64_t i = 0; i < size; ++i) product[i * size + i] = 1;
    for (int64_t last = first; last < std::ssize(matrices); ++last) {
      multiply(matrices[last].row(t), size, product);
      sums.at(first, last) += std::exp(spectral_entropy(product, size, 1));
    }
  }
}

// Sums over one layer's tokens. A dense MLP is one expert.
struct Load {
  std::vector<double> energies;  // Of each unit, expert by expert.
  std::vector<double> rows;      // Of each expert.

  void add(Runner& runner, const model::Hidden& hidden, int64_t inner) {
    const Values values = runner.read(hidden.values);
    const std::vector<float> counts =
        hidden.counts ? runner.read(*hidden.counts).all : std::vector<float>(1, static_cast<float>(values.rows));
    rows.resize(counts.size());
    energies.resize(counts.size() * inner);
    for (int64_t expert = 0, next = 0; expert < std::ssize(counts); ++expert) {
      rows[expert] += counts[expert];
      for (const int64_t end = next + static_cast<int64_t>(counts[expert]); next < end; ++next) {
        const std::span<const float> row = values.row(next);
        for (int64_t i = 0; i < inner; ++i) energies[expert * inner + i] += static_cast<double>(row[i]) * row[i];
      }
    }
  }

  double share_below(double part_of_mean) const {
    const auto count = static_cast<double>(energies.size());
    const double least = part_of_mean * sum_of(energies) / count;
    const auto idle = std::count_if(energies.begin(), energies.end(), [&](double energy) { return energy <= least; });
    return std::isfinite(least) ? static_cast<double>(idle) / count : NAN;
  }
};

}  // namespace

Figures routing_weights(const Bench& bench) {
  std::vector<std::vector<double>> mixers;
  Walk walk(bench.runner);
  for (int64_t window = 0; window < bench.windows; ++window) {
    size_t next = 0;
    const auto add = [&](const model::Probes& shown) {
      if (!shown.source_weights) return;
      const Values weights = bench.runner.read(*shown.source_weights);
      if (window == 0) mixers.emplace_back(weights.cols);
      for (size_t i = 0; i < weights.all.size(); ++i) mixers[next][i % weights.cols] += weights.all[i];
      ++next;
    };
    walk.start(bench.window(window));
    walk.pass_rest(add);
    walk.read_out(add);
  }
  size_t sources = 0;
  for (const std::vector<double>& mixer : mixers) sources = std::max(sources, mixer.size());
  Figure sums{"weights", {std::ssize(mixers), static_cast<int64_t>(sources)}};
  for (std::vector<double>& mixer : mixers) {
    mixer.resize(sources, NAN);
    sums.values.insert(sums.values.end(), mixer.begin(), mixer.end());
  }
  return {sums.over(bench.tokens()), Figure::number("block", static_cast<double>(bench.model().block))};
}

Figures mixing_ranks(const Bench& bench) {
  Figure sums;
  Walk walk(bench.runner);
  for (int64_t window = 0; window < bench.windows; ++window) {
    std::vector<Values> matrices;
    walk.start(bench.window(window));
    walk.pass_rest([&](const model::Probes& shown) {
      if (shown.mixing) matrices.push_back(bench.runner.read(*shown.mixing));
    });
    const auto count = std::ssize(matrices);
    if (window == 0) sums = Figure::triangle("rank", count, 0);
#pragma omp parallel for schedule(dynamic)
    for (int64_t first = 0; first < count; ++first) add_ranks(matrices, first, sums);
  }
  return {sums.over(bench.tokens())};
}

Figures unit_use(const Bench& bench) {
  const model::ModelSettings& model = bench.model();
  std::vector<Load> loads(bench.layers());
  Walk walk(bench.runner);
  for (int64_t window = 0; window < bench.windows; ++window) {
    walk.start(bench.window(window));
    for (int64_t layer = 0; layer < bench.layers(); ++layer) {
      walk.pass_layer([&](const model::Probes& shown) {
        if (shown.hidden) loads[layer].add(bench.runner, *shown.hidden, model.inners[layer]);
      });
    }
  }
  Figure evenness = Figure::list("evenness", bench.layers());
  Figure idle = Figure::list("idle", bench.layers());
  Figure balance = Figure::list("expert_evenness", bench.layers());
  Figure shares = Figure::matrix("expert_shares", bench.layers(), model.experts);
  for (int64_t layer = 0; layer < bench.layers(); ++layer) {
    const Load& load = loads[layer];
    evenness.values[layer] = evenness_of(load.energies);
    idle.values[layer] = load.share_below(bench.threshold);
    balance.values[layer] = evenness_of(load.rows);
    const double rows = sum_of(load.rows);
    for (int64_t expert = 0; expert < model.experts; ++expert) shares.at(layer, expert) = load.rows[expert] / rows;
  }
  Figures figures{evenness, idle, Figure::number("threshold", bench.threshold)};
  if (model.experts > 0) figures.insert(figures.end(), {balance, shares});
  return figures;
}

}  // namespace cinch::tools::depth
