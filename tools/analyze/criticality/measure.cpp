#include "tools/analyze/criticality/measure.h"

#include <algorithm>
#include <numeric>
#include <valarray>

namespace cinch::tools::criticality {
namespace {

// F: the covariance over initializations of the squares of two coordinates of a token, over the square of their mean.
class Fluctuation {
 public:
  // One initialization's stream, [T, width].
  void add(std::span<const float> stream, int64_t width) {
    const int64_t all = std::ssize(stream) / width;
    const int64_t tokens = std::min(all, kMostSampledTokens);
    if (draws_ < kMostGroups) groups_.emplace_back(tokens * kSums);
    std::valarray<double>& group = groups_[draws_++ % kMostGroups];
    const auto n = static_cast<double>(width);
    for (int64_t t = 0; t < tokens; ++t) {
      double second = 0;
      double fourth = 0;
      for (const double value : stream.subspan(t * all / tokens * width, width)) {
        second += value * value;
        fourth += (value * value) * (value * value);
      }
      group[std::slice(t * kSums, kSums, 1)] +=
          std::valarray<double>{1, (second * second - fourth) / (n * (n - 1)), second / n, second * second / (n * n)};
    }
  }

  // The error is a jackknife's, over groups of initializations.
  Estimate estimate() const {
    if (groups_.empty()) return {};
    std::valarray<double> totals(groups_.front().size());
    for (const std::valarray<double>& group : groups_) totals += group;
    Estimate without_one;
    for (const std::valarray<double>& group : groups_) without_one.add(fluctuation_of(totals - group));
    return {fluctuation_of(totals), without_one.error * static_cast<double>(groups_.size() - 1)};
  }

 private:
  // These bound the memory. Beyond, the tokens are evenly spaced ones.
  static constexpr int64_t kMostGroups = 32;
  static constexpr int64_t kMostSampledTokens = 256;

  // One token's sums: of 1, of the mean over i != j of h_i^2 h_j^2, of the mean of h_i^2, and of the square of that.
  enum Sum { kCount, kPairs, kSquares, kSquaredSquares, kSums };

  // The mean over the tokens. The square of a mean is too large by its variance, about 2 / (width * count), which can
  // far exceed F. Products of different initializations are not.
  static double fluctuation_of(const std::valarray<double>& sums) {
    double total = 0;
    for (const double* own = std::begin(sums); own != std::end(sums); own += kSums) {
      if (own[kCount] < 2) return NAN;
      total += own[kPairs] * (own[kCount] - 1) / (own[kSquares] * own[kSquares] - own[kSquaredSquares]) - 1;
    }
    return total / (static_cast<double>(sums.size()) / int{kSums});
  }

  std::vector<std::valarray<double>> groups_;  // Of each, some sums over its initializations, token by token.
  int64_t draws_ = 0;
};

double sum_of_squares(const Values& values) { return mean_square(values) * static_cast<double>(values.size()); }

// Returns the sum of the squares of the random gradient.
double seed_gradient(const Row& row, StackRunner& runner, StackRunner::Backward backward, int64_t tokens,
                     const Random& random) {
  // Random signs have the second moments of normal values, which is all that the estimate needs, and less noise.
  Values signs(tokens * row.width);
  uint64_t bits = 0;
  for (size_t i = 0; i < signs.size(); ++i, bits >>= 1) {
    if (i % 64 == 0) bits = random.bits(i);
    signs[i] = 2 * static_cast<float>(bits & 1) - 1;
  }
  runner.set_gradient(row.after, signs, backward);
  return static_cast<double>(signs.size());
}

std::vector<StackRunner::Term> written_by(const model::Unit& unit) {
  std::vector<StackRunner::Term> terms;
  for (const model::SliceAccess& access : unit.slices) {
    if (access.access != model::Access::Read) terms.push_back({access.slice, access.cols});
  }
  return terms;
}

class Trial {
 public:
  Trial(const Stack& stack, StackRunner& runner, const Random& random)
      : stack_(stack), runner_(runner), random_(random) {}

  // All but the whole stack's gradient.
  void forward(const Row& row, Measurement& samples, Fluctuation* fluctuation) {
    undo_.push_back(runner_.save(written_by(row.unit)));
    const double change = row.kind == Kind::Embedding ? NAN : change_with_input(row);
    std::map<std::string, Estimate> outputs;  // A matrix may serve several matmuls.
    const auto [input, output, added] = run_row(
        stack_, row, runner_,
        [&](const Parameter& matrix, const Values& values) { outputs[group_of(matrix)].add(mean_square(values)); });
    for (const auto& [group, square] : outputs) samples.outputs[group].add(square.mean);
    samples.variance.add(mean_square(output));
    samples.cosine.add(mean_cosine(output, row.width));
    if (fluctuation != nullptr) fluctuation->add(output, row.width);
    if (row.kind == Kind::Embedding) return;
    samples.input.add(mean_square(input));
    samples.parallel.add(change / mean_square(input));
    if (!added.empty()) samples.added.add(mean_square(added));
    if (added.size() == input.size()) {
      samples.overlap.add(std::inner_product(input.begin(), input.end(), added.begin(), 0.0) /
                          static_cast<double>(input.size()));
    }
    samples.perpendicular.add(perpendicular_gain(row, runner_, stack_.placement.tokens, random_.fork(undo_.size())));
  }

  // The rows come in reverse. Each runs again, from the stream that it found.
  void backward(const Row& row, Measurement& samples) {
    if (&row == &stack_.rows.back()) {
      top_ = seed_gradient(row, runner_, StackRunner::kWholeStack, stack_.placement.tokens, random_.fork(0));
    }
    const int64_t reach = row.kind == Kind::Embedding || stack_.is_plain() ? row.width : model::widest(stack_.model);
    samples.gradient.add(sum_of_squares(runner_.read_gradient(row.after, reach, StackRunner::kWholeStack)) / top_);
    if (row.kind == Kind::Embedding) return;
    runner_.restore(undo_.back());
    runner_.forward(row.unit);
    runner_.backward(StackRunner::kWholeStack);
    runner_.restore(undo_.back());
    undo_.pop_back();
  }

 private:
  // Of the output's mean square, for each relative change of the input's. It leaves the stream as it was.
  double change_with_input(const Row& row) {
    const StackRunner::Saved input = runner_.save(first_columns(row.before, row.from));
    double difference = 0;
    for (const float sign : {1.0F, -1.0F}) {
      runner_.restore(input, 1 + 0.01F * sign);
      runner_.forward(row.unit);
      difference += sign * mean_square(runner_.read_stream(row.after, row.width));
      runner_.restore(undo_.back());
    }
    runner_.restore(input);
    return difference / 0.04;
  }

  const Stack& stack_;
  StackRunner& runner_;
  Random random_;
  std::vector<StackRunner::Saved> undo_;  // For each row so far, what it overwrote.
  double top_ = 0;
};

void multiply_perpendicular_gains(std::vector<Measurement>& rows) {
  double product = 1;
  double relative_variance = 0;
  rows.front().product = {1, 0};
  for (Measurement& row : std::span(rows).subspan(1)) {
    product *= row.perpendicular.mean;
    relative_variance += std::pow(row.perpendicular.error / row.perpendicular.mean, 2);
    row.product = {product, product * std::sqrt(relative_variance)};
  }
}

}  // namespace

ProgressBar progress_of(const char* verb, const Stack& stack, const Trials& trials) {
  return {stderr, verb, trials.count * std::ssize(stack.rows), [](int64_t count) { return counted(count, "block"); }};
}

RowValues run_row(const Stack& stack, const Row& row, StackRunner& runner, const StackRunner::Visit& visit) {
  RowValues values;
  if (row.kind != Kind::Embedding) values.input = runner.read_stream(row.before, row.from);
  runner.forward(row.unit, visit);
  values.output = runner.read_stream(row.after, row.width);
  if (row.kind == Kind::Linear) {
    values.added = values.output;
    for (size_t i = 0; i < values.added.size() && stack.model.skip != 0; ++i) {
      values.added[i] -= static_cast<float>(stack.model.skip) * values.input[i];
    }
  } else if (row.is_branch()) {
    values.added = runner.read(*row.probes.branch);
    for (float& value : values.added) value *= static_cast<float>(row.probes.rule ? row.probes.rule->scale : 1);
  }
  return values;
}

double perpendicular_gain(const Row& row, StackRunner& runner, int64_t tokens, const Random& random) {
  const double given = seed_gradient(row, runner, StackRunner::kOneBranch, tokens, random);
  runner.backward(StackRunner::kOneBranch);
  return sum_of_squares(runner.read_gradient(row.before, row.from, StackRunner::kOneBranch)) / given;
}

std::vector<Measurement> measure(const Stack& stack, device::Backend& backend, const Trials& trials) {
  ProgressBar progress = progress_of("measured", stack, trials);
  StackRunner runner(stack, backend);
  std::vector<Measurement> rows(stack.rows.size());
  std::vector<Fluctuation> fluctuations(rows.size());
  if (trials.stored) runner.set_weights(trials.stored);
  for (int64_t index = 0; index < trials.count; ++index) {
    if (index == 0 || trials.stored) runner.set_batch(trials.batch(index));
    if (!trials.stored) runner.set_weights(drawn_weights(Random(trials.seed, "initializations").bits(index)));
    runner.clear_stream();
    Trial trial(stack, runner, Random(trials.seed, "gradients").fork(index));
    for (size_t row = 0; row < rows.size(); ++row) {
      trial.forward(stack.rows[row], rows[row], trials.stored ? nullptr : &fluctuations[row]);
      progress.add(1);
    }
    for (size_t row = rows.size(); row-- > 0;) trial.backward(stack.rows[row], rows[row]);
  }
  for (size_t row = 0; row < rows.size(); ++row) rows[row].fluctuation = fluctuations[row].estimate();
  multiply_perpendicular_gains(rows);
  return rows;
}

}  // namespace cinch::tools::criticality
