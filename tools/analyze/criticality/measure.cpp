#include "tools/analyze/criticality/measure.h"

#include <numeric>

namespace cinch::tools::criticality {
namespace {

struct Samples {
  Mean input, variance, added, overlap, parallel, perpendicular, gradient, cosine;
  Fluctuation fluctuation;
  std::map<std::string, Mean> outputs;
};

double sum_of_squares(const Values& values) { return mean_square(values) * static_cast<double>(values.size()); }

// Returns the sum of the squares of the random gradient.
double seed_gradient(const Row& row, Bench& bench, Bench::Lane lane, int64_t tokens, const Random& random) {
  // Random signs have the second moments of normal values, which is all that the estimate needs, and less noise.
  Values signs(tokens * row.width);
  uint64_t bits = 0;
  for (size_t i = 0; i < signs.size(); ++i, bits >>= 1) {
    if (i % 64 == 0) bits = random.bits(i);
    signs[i] = 2 * static_cast<float>(bits & 1) - 1;
  }
  bench.set_gradient(row.after, signs, lane);
  return static_cast<double>(signs.size());
}

std::vector<Bench::Term> written_by(const model::Unit& unit) {
  std::vector<Bench::Term> terms;
  for (const model::SliceAccess& access : unit.slices) {
    if (access.access != model::Access::Read) terms.push_back({access.slice, access.cols});
  }
  return terms;
}

class Trial {
 public:
  Trial(const Stack& stack, Bench& bench, const Random& random) : stack_(stack), bench_(bench), random_(random) {}

  // All but the whole stack's gradient.
  void go_up(const Row& row, Samples& samples, bool fluctuates) {
    undo_.push_back(bench_.save(written_by(row.unit)));
    const double change = row.kind == Kind::Embedding ? NAN : change_with_input(row);
    std::map<std::string, Mean> outputs;  // A matrix may serve several products.
    const auto [input, output, added] = pass(stack_, row, bench_, [&](const std::string& group, const Values& values) {
      outputs[group].add(mean_square(values));
    });
    for (const auto& [group, mean] : outputs) samples.outputs[group].add(mean.estimate().mean);
    samples.variance.add(mean_square(output));
    samples.cosine.add(mean_cosine(output, row.width));
    if (fluctuates) samples.fluctuation.add(output, row.width);
    if (row.kind == Kind::Embedding) return;
    samples.input.add(mean_square(input));
    samples.parallel.add(change / mean_square(input));
    if (!added.empty()) samples.added.add(mean_square(added));
    if (added.size() == input.size()) {
      samples.overlap.add(std::inner_product(input.begin(), input.end(), added.begin(), 0.0) /
                          static_cast<double>(input.size()));
    }
    samples.perpendicular.add(perpendicular_gain(row, bench_, stack_.placement.tokens, random_.fork(undo_.size())));
  }

  // The rows come in reverse. Each runs again, from the stream that it found.
  void go_down(const Row& row, Samples& samples) {
    if (&row == &stack_.rows.back()) {
      top_ = seed_gradient(row, bench_, Bench::kWholeStack, stack_.placement.tokens, random_.fork(0));
    }
    const int64_t reach = row.kind == Kind::Embedding || stack_.is_plain() ? row.width : model::widest(stack_.model);
    samples.gradient.add(sum_of_squares(bench_.read_gradient(row.after, reach, Bench::kWholeStack)) / top_);
    if (row.kind == Kind::Embedding) return;
    bench_.restore(undo_.back());
    bench_.forward(row.unit);
    bench_.backward(row.unit, Bench::kWholeStack);
    bench_.restore(undo_.back());
    undo_.pop_back();
  }

 private:
  // Of the output's mean square, for each relative change of the input's. It leaves the stream as it was.
  double change_with_input(const Row& row) {
    const Bench::Saved input = bench_.save(first_columns(row.before, row.from));
    double difference = 0;
    for (const float sign : {1.0F, -1.0F}) {
      bench_.restore(input, 1 + 0.01F * sign);
      bench_.forward(row.unit);
      difference += sign * mean_square(bench_.read_stream(row.after, row.width));
      bench_.restore(undo_.back());
    }
    bench_.restore(input);
    return difference / 0.04;
  }

  const Stack& stack_;
  Bench& bench_;
  Random random_;
  std::vector<Bench::Saved> undo_;  // For each row so far, what it overwrote.
  double top_ = 0;
};

std::vector<Measurement> summarize(const std::vector<Samples>& all) {
  std::vector<Measurement> rows;
  rows.reserve(all.size());
  double product = 1;
  double relative_variance = 0;
  for (const Samples& samples : all) {
    Measurement& row = rows.emplace_back(Measurement{.input = samples.input.estimate(),
                                                     .variance = samples.variance.estimate(),
                                                     .added = samples.added.estimate(),
                                                     .overlap = samples.overlap.estimate(),
                                                     .parallel = samples.parallel.estimate(),
                                                     .perpendicular = samples.perpendicular.estimate(),
                                                     .gradient = samples.gradient.estimate(),
                                                     .fluctuation = samples.fluctuation.estimate(),
                                                     .cosine = samples.cosine.estimate()});
    for (const auto& [group, mean] : samples.outputs) row.outputs[group] = mean.estimate();
    if (rows.size() > 1) {
      product *= row.perpendicular.mean;
      relative_variance += std::pow(row.perpendicular.error / row.perpendicular.mean, 2);
    }
    row.product = {product, product * std::sqrt(relative_variance)};
  }
  return rows;
}

}  // namespace

Passed pass(const Stack& stack, const Row& row, Bench& bench, const Bench::Visit& visit) {
  Passed passed;
  if (row.kind != Kind::Embedding) passed.input = bench.read_stream(row.before, row.from);
  bench.forward(row.unit, visit);
  passed.output = bench.read_stream(row.after, row.width);
  if (row.kind == Kind::Linear) {
    passed.added = passed.output;
    for (size_t i = 0; i < passed.added.size() && stack.model.skip != 0; ++i) {
      passed.added[i] -= static_cast<float>(stack.model.skip) * passed.input[i];
    }
  } else if (row.is_branch()) {
    passed.added = bench.read(*row.probes.branch);
    for (float& value : passed.added) value *= static_cast<float>(row.probes.rule ? row.probes.rule->scale : 1);
  }
  return passed;
}

double perpendicular_gain(const Row& row, Bench& bench, int64_t tokens, const Random& random) {
  const double given = seed_gradient(row, bench, Bench::kOneBranch, tokens, random);
  bench.backward(row.unit, Bench::kOneBranch);
  return sum_of_squares(bench.read_gradient(row.before, row.from, Bench::kOneBranch)) / given;
}

std::vector<Measurement> measure(const Stack& stack, device::Backend& backend, const Trials& trials) {
  Bench bench(stack, backend);
  std::vector<Samples> samples(stack.rows.size());
  if (trials.stored) bench.set_weights(trials.stored);
  for (int64_t index = 0; index < trials.count; ++index) {
    if (index == 0 || trials.stored) bench.set_batch(trials.batch(index));
    if (!trials.stored) bench.set_weights(drawn_weights(Random(trials.seed, "initializations").bits(index)));
    bench.clear_stream();
    Trial trial(stack, bench, Random(trials.seed, "gradients").fork(index));
    for (size_t row = 0; row < samples.size(); ++row) {
      trial.go_up(stack.rows[row], samples[row], !trials.stored);
      trials.progress();
    }
    for (size_t row = samples.size(); row-- > 0;) trial.go_down(stack.rows[row], samples[row]);
  }
  return summarize(samples);
}

}  // namespace cinch::tools::criticality
