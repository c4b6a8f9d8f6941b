// The logit lens.
#include <algorithm>

#include "tools/analyze/depth/analyses.h"

namespace cinch::tools::depth {
namespace {

constexpr size_t kTop = 5;

// What is compared of one token's logits.
struct Reading {
  double log_sum = 0;
  std::vector<int64_t> top;  // The likeliest first, and of equals the lowest id.
};

Reading reading_of(std::span<const float> logits) {
  Reading reading;
  std::vector<int64_t>& top = reading.top;
  for (int64_t id = 0; id < std::ssize(logits); ++id) {
    if (top.size() == kTop && logits[id] <= logits[top.back()]) continue;
    top.insert(std::find_if(top.begin(), top.end(), [&](int64_t other) { return logits[other] < logits[id]; }), id);
    if (top.size() > kTop) top.pop_back();
  }
  const float largest = logits[top.front()];
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - largest);
  reading.log_sum = largest + std::log(sum);
  return reading;
}

// The mean of the log-probabilities that `logits` give, under `chances`.
double expected_log(std::span<const float> chances, std::span<const float> logits, double log_sum) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t id = 0; id < logits.size(); ++id) sum += chances[id] * (logits[id] - log_sum);
  return sum;
}

// What the whole model predicts for a window.
struct Prediction {
  explicit Prediction(const Values& logits) : chances(logits), readings(logits.rows), own_logs(logits.rows) {
#pragma omp parallel for
    for (int64_t t = 0; t < logits.rows; ++t) {
      readings[t] = reading_of(logits.row(t));
      for (float& value : std::span(chances.all).subspan(t * logits.cols, logits.cols)) {
        value = static_cast<float>(std::exp(value - readings[t].log_sum));
      }
      own_logs[t] = expected_log(chances.row(t), logits.row(t), readings[t].log_sum);
    }
  }

  Values chances;
  std::vector<Reading> readings;
  std::vector<double> own_logs;
};

struct Comparison {
  double loss = 0, kl = 0, shared = 0;
};

std::vector<Comparison> compare(const Prediction& last, const Values& logits, std::span<const int32_t> targets) {
  std::vector<Comparison> tokens(logits.rows);
#pragma omp parallel for
  for (int64_t t = 0; t < logits.rows; ++t) {
    const std::span<const float> row = logits.row(t);
    const Reading own = reading_of(row);
    const std::vector<int64_t>& wanted = last.readings[t].top;
    if (targets[t] != device::kMasked) tokens[t].loss = own.log_sum - row[targets[t]];
    tokens[t].kl = last.own_logs[t] - expected_log(last.chances.row(t), row, own.log_sum);
    for (const int64_t id : own.top)
      tokens[t].shared += static_cast<double>(std::count(wanted.begin(), wanted.end(), id));
    tokens[t].shared /= std::isfinite(tokens[t].kl) ? static_cast<double>(wanted.size()) : NAN;
  }
  return tokens;
}

}  // namespace

Figures logit_lens(const Bench& bench) {
  const int64_t count = bench.layers() + 1;
  Figure losses = Figure::list("cross_entropy", count);
  Figure divergences = Figure::list("kl", count);
  Figure shared = Figure::list("top5", count);
  Walk walk(bench.runner);
  Walk early(bench.runner);
  for (int64_t window = 0; window < bench.windows; ++window) {
    // A second pass costs less than keeping every state's logits until the last are known.
    const Passage passage = bench.window(window);
    walk.start(passage);
    walk.pass_rest();
    const Prediction last(walk.logits());
    walk.start(passage);
    for (int64_t cut = 0; cut < count; ++cut) {
      if (cut > 0) walk.pass_layer();
      early.follow(walk);
      for (const Comparison& token : compare(last, early.logits(), passage.targets)) {
        losses.values[cut] += token.loss;
        divergences.values[cut] += token.kl;
        shared.values[cut] += token.shared;
      }
    }
  }
  return {losses.over(static_cast<double>(bench.targets)), divergences.over(bench.tokens()),
          shared.over(bench.tokens())};
}

}  // namespace cinch::tools::depth
