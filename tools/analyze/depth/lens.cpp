// The logit lens.
#include <algorithm>

#include "tools/analyze/depth/analyses.h"

namespace cinch::tools::depth {
namespace {

constexpr size_t kTop = 5;

// What is compared of one token's logits.
struct LogitSummary {
  double log_sum = 0;
  std::vector<int64_t> top;  // The likeliest first, and of equals the lowest id.
};

LogitSummary summarize(std::span<const float> logits) {
  LogitSummary summary;
  std::vector<int64_t>& top = summary.top;
  for (int64_t id = 0; id < std::ssize(logits); ++id) {
    if (top.size() == kTop && logits[id] <= logits[top.back()]) continue;
    top.insert(std::ranges::find_if(top, [&](int64_t other) { return logits[other] < logits[id]; }), id);
    if (top.size() > kTop) top.pop_back();
  }
  const float largest = logits[top.front()];
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - largest);
  summary.log_sum = largest + std::log(sum);
  return summary;
}

// The mean of the log-probabilities that `logits` give, under `probabilities`.
double expected_log(std::span<const float> probabilities, std::span<const float> logits, double log_sum) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t id = 0; id < logits.size(); ++id) sum += probabilities[id] * (logits[id] - log_sum);
  return sum;
}

// What the whole model predicts for a window.
struct Prediction {
  explicit Prediction(const HostMatrix& logits) : probabilities(logits), summaries(logits.rows), own_logs(logits.rows) {
#pragma omp parallel for
    for (int64_t t = 0; t < logits.rows; ++t) {
      summaries[t] = summarize(logits.row(t));
      for (float& value : std::span(probabilities.values).subspan(t * logits.cols, logits.cols)) {
        value = static_cast<float>(std::exp(value - summaries[t].log_sum));
      }
      own_logs[t] = expected_log(probabilities.row(t), logits.row(t), summaries[t].log_sum);
    }
  }

  HostMatrix probabilities;
  std::vector<LogitSummary> summaries;
  std::vector<double> own_logs;
};

struct Comparison {
  double loss = 0, kl = 0, shared = 0;
};

std::vector<Comparison> compare(const Prediction& last, const HostMatrix& logits, std::span<const int32_t> targets) {
  std::vector<Comparison> tokens(logits.rows);
#pragma omp parallel for
  for (int64_t t = 0; t < logits.rows; ++t) {
    const std::span<const float> row = logits.row(t);
    const LogitSummary own = summarize(row);
    const std::vector<int64_t>& wanted = last.summaries[t].top;
    if (targets[t] != device::kMasked) tokens[t].loss = own.log_sum - row[targets[t]];
    tokens[t].kl = last.own_logs[t] - expected_log(last.probabilities.row(t), row, own.log_sum);
    for (const int64_t id : own.top) tokens[t].shared += static_cast<double>(std::ranges::count(wanted, id));
    tokens[t].shared /= std::isfinite(tokens[t].kl) ? static_cast<double>(wanted.size()) : NAN;
  }
  return tokens;
}

}  // namespace

io::Json logit_lens(const Experiment& experiment) {
  const int64_t count = experiment.layers() + 1;
  Vector losses(count);
  Vector divergences(count);
  Vector shared(count);
  ForwardPass pass(experiment.model);
  ForwardPass early(experiment.model);
  for (int64_t window = 0; window < experiment.windows; ++window) {
    // A second pass costs less than keeping every state's logits until the last are known.
    const parallel::TokenBatch batch = experiment.window(window);
    pass.start(batch);
    pass.run_rest();
    const Prediction last(pass.logits());
    pass.start(batch);
    for (int64_t cut = 0; cut < count; ++cut) {
      if (cut > 0) pass.run_layer();
      early.follow(pass);
      for (const Comparison& token : compare(last, early.logits(), batch.targets)) {
        losses[cut] += token.loss;
        divergences[cut] += token.kl;
        shared[cut] += token.shared;
      }
    }
  }
  return {{"cross_entropy", divided(losses, static_cast<double>(experiment.targets))},
          {"kl", divided(divergences, experiment.tokens())},
          {"top5", divided(shared, experiment.tokens())}};
}

}  // namespace cinch::tools::depth
