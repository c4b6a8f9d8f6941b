// The analyses of what sublayers show of their insides: routes, and the MLP's units.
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

// The number of equal parts that have the same sum and the same sum of squares.
double participation_of(std::span<const double> parts) {
  return std::pow(sum_of(parts), 2) / std::inner_product(parts.begin(), parts.end(), parts.begin(), 0.0);
}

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
void add_ranks(const std::vector<HostMatrix>& matrices, int64_t first, Matrix& sums) {
  const int64_t size = std::llround(std::sqrt(static_cast<double>(matrices[first].cols)));
  for (int64_t t = 0; t < matrices[first].rows; ++t) {
    std::vector<double> product(size * size);
    for (int64_t i = 0; i < size; ++i) product[i * size + i] = 1;
    for (int64_t last = first; last < std::ssize(matrices); ++last) {
      multiply(matrices[last].row(t), size, product);
      sums[first][last] += std::exp(spectral_entropy(product, size, 1));
    }
  }
}

// Sums over one layer's tokens. A dense MLP is one expert.
struct Load {
  std::vector<double> energies;  // Of each unit, expert by expert.
  std::vector<double> rows;      // Of each expert.

  void add(parallel::EagerRunner& runner, const model::Hidden& hidden, int64_t inner) {
    const HostMatrix values = runner.read(hidden.values);
    const std::vector<float> counts =
        hidden.counts ? runner.read(*hidden.counts).values : std::vector<float>(1, static_cast<float>(values.rows));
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
    const auto idle = std::ranges::count_if(energies, [&](double energy) { return energy <= least; });
    return std::isfinite(least) ? static_cast<double>(idle) / count : NAN;
  }
};

}  // namespace

io::Json routing_weights(const Experiment& experiment) {
  Matrix mixers;
  ForwardPass pass(experiment.model);
  for (int64_t window = 0; window < experiment.windows; ++window) {
    size_t next = 0;
    const auto add = [&](const model::Probes& probes) {
      if (!probes.source_weights) return;
      const HostMatrix weights = experiment.model.runner.read(*probes.source_weights);
      if (window == 0) mixers.emplace_back(weights.cols);
      for (size_t i = 0; i < weights.values.size(); ++i) mixers[next][i % weights.cols] += weights.values[i];
      ++next;
    };
    pass.start(experiment.window(window));
    pass.run_rest(add);
    pass.read_out(add);
  }
  const size_t sources = std::ranges::max(mixers, {}, &Vector::size).size();
  for (Vector& mixer : mixers) mixer.resize(sources, NAN);
  return {{"weights", divided(mixers, experiment.tokens())}, {"block", experiment.model.settings.block}};
}

io::Json mixing_ranks(const Experiment& experiment) {
  Matrix sums;
  ForwardPass pass(experiment.model);
  for (int64_t window = 0; window < experiment.windows; ++window) {
    std::vector<HostMatrix> matrices;
    pass.start(experiment.window(window));
    pass.run_rest([&](const model::Probes& probes) {
      if (probes.mixing) matrices.push_back(experiment.model.runner.read(*probes.mixing));
    });
    const auto count = std::ssize(matrices);
    if (window == 0) sums = upper_triangle(count, 0);
#pragma omp parallel for schedule(dynamic)
    for (int64_t first = 0; first < count; ++first) add_ranks(matrices, first, sums);
  }
  return {{"rank", divided(sums, experiment.tokens())}};
}

io::Json unit_use(const Experiment& experiment) {
  const model::ModelSettings& model = experiment.model.settings;
  std::vector<Load> loads(experiment.layers());
  ForwardPass pass(experiment.model);
  for (int64_t window = 0; window < experiment.windows; ++window) {
    pass.start(experiment.window(window));
    for (int64_t layer = 0; layer < experiment.layers(); ++layer) {
      pass.run_layer([&](const model::Probes& probes) {
        if (probes.hidden) loads[layer].add(experiment.model.runner, *probes.hidden, model.inners[layer]);
      });
    }
  }
  Vector evenness(experiment.layers());
  Vector ratios(experiment.layers());
  Vector participation(experiment.layers());
  Vector idle(experiment.layers());
  Vector balance(experiment.layers());
  Matrix shares(experiment.layers());
  for (int64_t layer = 0; layer < experiment.layers(); ++layer) {
    const Load& load = loads[layer];
    evenness[layer] = evenness_of(load.energies);
    ratios[layer] = participation_of(load.energies);
    participation[layer] = ratios[layer] / static_cast<double>(load.energies.size());
    idle[layer] = load.share_below(experiment.threshold);
    balance[layer] = evenness_of(load.rows);
    shares[layer] = divided(load.rows, sum_of(load.rows));
  }
  io::Json results{{"evenness", evenness},
                   {"participation_ratio", ratios},
                   {"participation", participation},
                   {"idle", idle},
                   {"threshold", experiment.threshold}};
  if (model.experts > 0) results.update({{"expert_evenness", balance}, {"expert_shares", shares}});
  return results;
}

}  // namespace cinch::tools::depth
