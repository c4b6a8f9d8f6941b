// Residual models. The laws of ReLU blocks are those of Sliding Networks, and the rest is our extension of them.
#include "tools/analyze/criticality/predict.h"

#include <algorithm>
#include <numeric>

#include "model/scaling/critical_point.h"

namespace cinch::tools::criticality {
namespace {

// Of the channels of a group.
constexpr double kCorrelation = 0.5;

// An MLP, or one expert, on an input of some mean square.
struct MlpMoments {
  double square = 0;    // The mean square of its output.
  double grouping = 1;  // The factor in that which comes from grouped channels.
  double slope = NAN;   // Its gain on squared gradients.
  double noise = NAN;   // The variance of `square` that the finite number of channels causes.
};

MlpMoments moments_of(const Stack& stack, const Row& row, double input) {
  const bool is_gated = row.find(Role::MlpGate) != nullptr;
  const double up_gain = gain_of(row, Role::MlpUp);
  const double up = up_gain * input + gain_of(row, Role::MlpUpBias);
  const double activated_gain = is_gated ? gain_of(row, Role::MlpGate) : up_gain;
  const double activated = is_gated ? activated_gain * input + gain_of(row, Role::MlpGateBias) : up;
  const double down_gain = gain_of(row, Role::MlpDown);
  const model::GaussianAverages at = model::gaussian_averages(stack.model.activation, activated);
  const double square = at.square * (is_gated ? up : 1);
  MlpMoments moments;
  if (const int64_t group = row.last_matrix()->groups.size; group > 1) {
    const double pair =
        model::pair_average(stack.model.activation, activated, kCorrelation) * (is_gated ? kCorrelation * up : 1);
    moments.grouping += static_cast<double>(group - 1) * kCorrelation * pair / square;
  } else {
    const double fourth = at.fourth * (is_gated ? 3 * up * up : 1);
    moments.slope = down_gain * (is_gated ? at.slope * up * activated_gain + at.square * up_gain : at.slope * up_gain);
    moments.noise = down_gain * down_gain * (fourth - square * square) / static_cast<double>(row.channels);
  }
  moments.square = down_gain * square * moments.grouping + gain_of(row, Role::MlpDownBias);
  return moments;
}

// What a norm multiplies a mean square by.
double norm_gain(const std::optional<double>& eps, double square) { return eps ? 1 / (square + *eps) : 1; }

// A branch on a stream of some mean square.
struct Response {
  double added = 0;  // For attention and experts, the most that they can add.
  double slope = NAN, noise = NAN;
};

Response respond(const Stack& stack, const Row& row, double stream) {
  const model::ResidualRule& rule = *row.probes.rule;
  const double in_gain = rule.boost * rule.boost * (stack.model.norm ? norm_gain(rule.input_norm, stream) : 1);
  // Attention averages its values, and a router's weights sum to 1 at most. A shared expert's is 1.
  MlpMoments moments =
      row.kind == Kind::Attention
          ? MlpMoments{in_gain * stream * gain_of(row, Role::Value) * gain_of(row, Role::AttentionOutput)}
          : moments_of(stack, row, in_gain * stream);
  if (row.kind == Kind::Experts) moments.square *= static_cast<double>(1 + stack.model.shared_experts);
  const double out_gain = rule.scale * rule.scale * norm_gain(rule.output_norm, moments.square);
  return {out_gain * moments.square, out_gain * moments.slope * in_gain, out_gain * out_gain * moments.noise};
}

// The stream's statistics, row after row.
class Recursion {
 public:
  explicit Recursion(const Stack& stack) : stack_(stack), variances_(model::widest(stack.model)) {}

  // `added_by_data` gives what attention or experts add, from the most that they can.
  Prediction pass(const Row& row, const std::function<double(double most)>& added_by_data) {
    Prediction found = row.is_branch()               ? branch(row, added_by_data)
                       : row.kind == Kind::Expansion ? expand(row)
                                                     : embed(row);
    found.variance = mean(row.width);
    found.fluctuation = fluctuation(row.width);
    if (row.kind == Kind::Embedding) start_ = found.variance;
    found.least_growth = found.most_growth = mean(std::min(row.width, stack_.model.width)) / start_;
    return found;
  }

 private:
  // A branch's part of the covariance of two squared coordinates, among the first `reach`.
  struct Noise {
    int64_t reach = 0;
    double covariance = 0;
  };

  double mean(int64_t width) const {
    return std::accumulate(variances_.begin(), variances_.begin() + width, 0.0) / static_cast<double>(width);
  }

  double fluctuation(int64_t width) const {
    const double variance = mean(width);
    const auto n = static_cast<double>(width);
    double sum = 0;
    for (const auto& [reach, covariance] : noises_) {
      sum += covariance * std::pow(static_cast<double>(std::min(reach, width)) / n, 2);
    }
    // Coordinates of unequal variance lower the mean over pairs.
    double spread = 0;
    if (const auto end = variances_.begin() + width;
        std::adjacent_find(variances_.begin(), end, std::not_equal_to()) != end) {
      for (int64_t i = 0; i < width; ++i) spread += std::pow(variances_[i] - variance, 2);
    }
    return knows_noise_ ? (sum - spread / (n * (n - 1))) / (variance * variance) : NAN;
  }

  Prediction embed(const Row& row) {
    const double scale = stack_.model.scaling.embedding_mult;
    std::fill_n(variances_.begin(), row.width, scale * scale * model::variance_of(*row.last_matrix()));
    return {};
  }

  Prediction expand(const Row& row) {
    const int64_t kept = stack_.model.expand == model::Expand::ProjectAll ? 0 : row.from;
    const double gain = gain_of(row, Role::Expansion);
    std::fill(variances_.begin() + kept, variances_.begin() + row.width, gain * mean(row.from));
    for (Noise& noise : noises_) noise.reach = std::min(noise.reach, row.from);
    knows_noise_ = knows_noise_ && gain == 0;
    const double both = std::lerp(gain, 1, static_cast<double>(kept) / static_cast<double>(row.width));
    return {.parallel = both, .perpendicular = both};
  }

  Prediction branch(const Row& row, const std::function<double(double most)>& added_by_data) {
    if (!row.probes.rule) {
      std::ranges::fill(variances_, NAN);
      return {};
    }
    const model::ResidualRule& rule = *row.probes.rule;
    const double before = mean(row.width);
    const Response response = respond(stack_, row, before);
    const double added = row.kind == Kind::Mlp ? response.added : added_by_data(response.added);
    const double gain = norm_gain(rule.stream_norm, before + added);
    for (int64_t i = 0; i < row.width; ++i) variances_[i] = gain * (variances_[i] + added);
    knows_noise_ = knows_noise_ && !rule.stream_norm && !rule.output_norm;
    if (row.kind != Kind::Mlp) return {};

    const auto after = [&](double scale) {
      const double sum = scale * scale * before + respond(stack_, row, scale * scale * before).added;
      return sum * norm_gain(rule.stream_norm, sum);
    };
    const double parallel = (after(1.01) - after(0.99)) / (0.04 * before);
    if (!stack_.model.norm) amplify(row, parallel, before);
    noises_.push_back({row.width, response.noise});
    return {.added = added, .parallel = parallel, .perpendicular = gain * (1 + response.slope)};
  }

  // Without a norm, a branch follows the stream's mean square, whose variance is the covariance and 2 C^2 / n.
  void amplify(const Row& row, double parallel, double variance) {
    knows_noise_ = knows_noise_ && row.width == stack_.model.width;
    for (Noise& noise : noises_) noise.covariance *= parallel * parallel;
    noises_.push_back(
        {row.width, (parallel * parallel - 1) * 2 * variance * variance / static_cast<double>(row.width)});
  }

  const Stack& stack_;
  std::vector<double> variances_;  // Of each coordinate.
  std::vector<Noise> noises_;
  double start_ = 0;
  bool knows_noise_ = true;
};

std::vector<Prediction> predict_residual(const Stack& stack, std::span<const double> added) {
  std::vector<Prediction> rows;
  rows.reserve(stack.rows.size());
  Recursion lower(stack);
  Recursion upper(stack);
  bool depends_on_data = false;
  for (const Row& row : stack.rows) {
    const size_t index = rows.size();
    Prediction found = lower.pass(row, [&](double /*most*/) { return added.empty() ? 0 : added[index]; });
    const Prediction most = upper.pass(row, [](double bound) { return bound; });
    depends_on_data = depends_on_data || (added.empty() && row.is_branch() && row.kind != Kind::Mlp);
    found.least = found.most = found.variance;
    if (depends_on_data) {
      // Behind a norm, an MLP adds the same to any stream that is well above the norm's eps.
      const bool agree = std::abs(most.added - found.added) <= 0.01 * found.added;
      found = {.least = found.variance,
               .most = most.variance,
               .least_growth = found.least_growth,
               .most_growth = most.most_growth,
               .added = agree ? found.added : NAN,
               .fluctuation = found.fluctuation};
    }
    rows.push_back(found);
  }
  return rows;
}

}  // namespace

double gain_of(const Row& row, Role role) {
  const Parameter* tensor = row.find(role);
  if (tensor == nullptr) return 0;
  return model::variance_of(*tensor) * static_cast<double>(tensor->shape.dims.size() == 2 ? tensor->shape.dims[1] : 1);
}

double diffusion_rate(const Stack& stack, const Row& row) {
  if (!row.probes.rule || row.probes.rule->output_norm) return NAN;
  const double grouping = row.kind == Kind::Attention ? 1 : moments_of(stack, row, 1).grouping;
  return std::pow(row.probes.rule->scale, 2) * model::variance_of(*row.last_matrix()) *
         static_cast<double>(row.channels) * grouping;
}

std::vector<Prediction> predict(const Stack& stack, std::span<const double> added) {
  std::vector<Prediction> rows = stack.is_plain() ? predict_plain(stack) : predict_residual(stack, added);
  rows.front().product = 1;
  for (size_t i = 1; i < rows.size(); ++i) rows[i].product = rows[i - 1].product * rows[i].perpendicular;
  return rows;
}

}  // namespace cinch::tools::criticality
