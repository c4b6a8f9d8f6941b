// The router: each token's choice of experts, the order of the assignments, and the router loss.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "device/cpu/kernels.h"
#include "device/cpu/threads.h"
#include "device/router_scores.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/router.cpp"
#include <hwy/foreach_target.h>  // NOLINT(bugprone-suspicious-include)

#include "device/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cinch::device::cpu::HWY_NAMESPACE {

// As sum_lanes, but in short runs: over many similar terms, the roundings of one f32 sum would all go one way.
template <typename Term>
HWY_INLINE float sum_runs(int64_t count, const Term& term) {
  constexpr int64_t kRun = 64;
  double sum = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    sum += sum_lanes(std::min(kRun, count - first), [&](auto d, int64_t i) HWY_ATTR { return term(d, first + i); });
  }
  return static_cast<float>(sum);
}

// Of one token's softmax p over all experts.
struct Softmax {
  float largest, sum;
  float load;  // sum_e(p_e * loads_e)
};

// It leaves exp(logit - largest) in `exponentials`.
Softmax softmax_of(const float* logits, const float* loads, int64_t count, float* exponentials) {
  float largest = logits[0];
  for (int64_t e = 1; e < count; ++e) largest = std::max(largest, logits[e]);
  const float sum = sum_runs(count, [=](auto d, int64_t e) HWY_ATTR {
    const auto weight = fast_exp(d, hn::LoadU(d, logits + e) - hn::Set(d, largest));
    hn::StoreU(weight, d, exponentials + e);
    return weight;
  });
  const float load = sum_runs(
      count, [=](auto d, int64_t e) HWY_ATTR { return hn::LoadU(d, exponentials + e) * hn::LoadU(d, loads + e); });
  return {largest, sum, load / sum};
}

// Of loads [B, E], those of a token's run.
const float* loads_of(const Tensor& loads, const Tensor& logits, int64_t token) {
  return row(loads, token / (logits.rows / loads.rows));
}

// terms [T, kRouterSums]: each token's loss and entropy.
void router_terms(const Tensor& all_logits, const Tensor& loads, float* terms, Range tokens) {
  std::array<float, kMaxExperts> storage;
  float* exponentials = storage.data();
  for (int64_t t = tokens.begin; t < tokens.end; ++t) {
    const float* logits = row(all_logits, t);
    const Softmax p = softmax_of(logits, loads_of(loads, all_logits, t), all_logits.cols, exponentials);
    const float gaps = sum_runs(all_logits.cols, [=](auto d, int64_t e) HWY_ATTR {
      const auto weight = hn::LoadU(d, exponentials + e);
      // A logit of minus infinity adds nothing.
      return hn::IfThenZeroElse(weight == hn::Zero(d), weight * (hn::Set(d, p.largest) - hn::LoadU(d, logits + e)));
    });
    const float log_of_sum = std::log(p.sum);
    const float log_sum = p.largest + log_of_sum;
    terms[kRouterSums * t] = p.load + kLogSumWeight * log_sum * log_sum;
    terms[kRouterSums * t + 1] = log_of_sum + gaps / p.sum;
  }
}

// dlogits_e = scale * p_e * (loads_e - load + 2 kLogSumWeight logsumexp), and the gradient through the weights. Its
// mean term goes to all logits that their softmax covers.
void router_gradient(const Routing& op, const Tensor& all_loads, const Tensor& dlogits, const Tensor& dweights,
                     float scale, Range tokens) {
  const Tensor& logits = op.logits;
  for (int64_t t = tokens.begin; t < tokens.end; ++t) {
    float* out = row(dlogits, t);
    const float* loads = loads_of(all_loads, logits, t);
    const Softmax p = softmax_of(row(logits, t), loads, logits.cols, out);
    const float shift = 2 * kLogSumWeight * (p.largest + std::log(p.sum)) - p.load;
    const float factor = scale / p.sum;
    const float* weights = row(op.weights, t);
    const float* dweight = row(dweights, t);
    const float mean = std::inner_product(weights, weights + op.weights.cols, dweight, 0.0F);
    const float to_all = op.normalizes ? 0 : mean;
    for_lanes(logits.cols, [=](auto d, int64_t e) HWY_ATTR {
      const auto weight = hn::LoadU(d, out + e);
      const auto of_loss = weight * hn::Set(d, factor) * (hn::LoadU(d, loads + e) + hn::Set(d, shift));
      hn::StoreU(hn::NegMulAdd(weight, hn::Set(d, to_all / p.sum), of_loss), d, out + e);
    });
    for (int64_t k = 0; k < op.weights.cols; ++k) {
      out[row<int32_t>(op.experts, t)[k]] += weights[k] * (dweight[k] - (mean - to_all));
    }
  }
}

}  // namespace cinch::device::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cinch::device::cpu {
namespace {

// A logit costs about as much as this many elements of a copy.
constexpr int64_t kCostOfLogit = 8;

// An insertion sort that keeps the best K. Until the end, `weights` holds their ranks.
void choose(const Routing& op, int64_t token) {
  const RouterScores scores(row(op.logits, token), op.bias.size() > 0 ? row(op.bias, 0) : nullptr, op.logits.cols,
                            op.normalizes);
  auto* experts = row<int32_t>(op.experts, token);
  float* weights = row(op.weights, token);
  const int64_t choices = op.experts.cols;
  for (int32_t e = 0; e < op.logits.cols; ++e) {
    const float rank = scores.rank(e);
    if (e >= choices && rank <= weights[choices - 1]) continue;
    int64_t k = std::min<int64_t>(e, choices - 1);
    for (; k > 0 && rank > weights[k - 1]; --k) {
      weights[k] = weights[k - 1];
      experts[k] = experts[k - 1];
    }
    weights[k] = rank;
    experts[k] = e;
  }
  scores.weigh(weights, experts, choices);
}

// A counting sort. No token has an expert twice, so the assignments' own order is that by token.
void sort_assignments(const Routing& op) {
  const auto* experts = row<int32_t>(op.experts, 0);
  auto* slots = row<int32_t>(op.slots, 0);
  std::array<int32_t, kMaxExperts> next;
  std::fill_n(next.begin(), op.logits.cols, 0);
  for (int64_t i = 0; i < op.experts.size(); ++i) ++next[experts[i]];
  std::copy_n(next.begin(), op.logits.cols, row(op.counts, 0));
  std::exclusive_scan(next.begin(), next.begin() + op.logits.cols, next.begin(), 0);
  for (int64_t i = 0; i < op.experts.size(); ++i) slots[i] = next[experts[i]]++;
}

void count_runs(const Routing& op) {
  check_balance(op, op.balance);
  const int64_t length = op.experts.size() / op.balance.rows;
  for (int64_t run = 0; run < op.balance.rows; ++run) {
    const int32_t* experts = row<int32_t>(op.experts, 0) + run * length;
    float* counts = row(op.balance, run);
    std::fill_n(counts, op.balance.cols, 0.0F);
    for (int64_t i = 0; i < length; ++i) ++counts[experts[i]];
  }
}

// loads_e = E f_e for each row of the balance, packed at `place`.
Tensor write_loads(float* place, const Tensor& balance) {
  const Tensor loads = Tensor::packed(reinterpret_cast<std::byte*>(place), balance.rows, balance.cols);
  for (int64_t run = 0; run < balance.rows; ++run) {
    const float* counts = row(balance, run);
    const double total = std::accumulate(counts, counts + balance.cols, 0.0);
    const double factor = total > 0 ? static_cast<double>(balance.cols) / total : 0;
    for (int64_t e = 0; e < balance.cols; ++e) row(loads, run)[e] = static_cast<float>(factor * counts[e]);
  }
  return loads;
}

}  // namespace

HWY_EXPORT(router_terms);
HWY_EXPORT(router_gradient);

void CpuStream::route(const Routing& op) {
  check_choices(op);
  ensure(op.slots.same_shape(op.experts) && op.slots.is_packed() && op.counts.cols == op.logits.cols,
         "a routing has room for its slots and counts");
  parallel_for(op.logits.rows, kCostOfLogit * op.logits.cols, [&](int64_t t) { choose(op, t); });
  sort_assignments(op);
  if (op.balance.size() > 0) count_runs(op);
}

// The tokens' terms are summed in order, so the result does not depend on the threads.
void CpuStream::router_statistics(Tensor sums, const Routing& op, Tensor balance) {
  const int64_t tokens = op.logits.rows;
  const int64_t experts = op.logits.cols;
  check_balance(op, balance);
  ensure(experts <= kMaxExperts && sums.cols == kRouterSums + experts && op.counts.cols == experts,
         "the shapes of a router's statistics agree");
  if (tokens == 0) return;
  float* terms = workspace_.floats(kRouterSums * tokens + balance.size());
  const Tensor loads = write_loads(terms + kRouterSums * tokens, balance);
  parallel_ranges(tokens, kCostOfLogit * experts, [&](Range own) {
    HWY_DYNAMIC_DISPATCH(router_terms)(op.logits, loads, terms, own);
  });
  for (int64_t i = 0; i < kRouterSums; ++i) {
    double sum = 0;
    for (int64_t t = 0; t < tokens; ++t) sum += terms[kRouterSums * t + i];
    row(sums, 0)[i] += static_cast<float>(op.share * sum / static_cast<double>(tokens));
  }
  scaled_copy(sums.col_range({kRouterSums, sums.cols}), op.counts, 1, true);
}

void CpuStream::route_backward(const Routing& op, Tensor balance, Tensor dlogits, Tensor dweights,
                               float router_loss_scale) {
  check_choices(op);
  check_balance(op, balance);
  ensure(dlogits.same_shape(op.logits) && dweights.same_shape(op.weights), "the shapes of a router's gradients agree");
  if (op.logits.rows == 0) return;
  float* room = workspace_.floats(dlogits.size() + balance.size());
  const Tensor wide = Tensor::packed(reinterpret_cast<std::byte*>(room), dlogits.rows, dlogits.cols);
  const Tensor loads = write_loads(room + dlogits.size(), balance);
  const float scale = router_loss_scale / static_cast<float>(op.logits.rows);
  parallel_ranges(op.logits.rows, kCostOfLogit * op.logits.cols, [&](Range tokens) {
    HWY_DYNAMIC_DISPATCH(router_gradient)(op, loads, wide, dweights, scale, tokens);
  });
  scaled_copy(dlogits, wide, 1, false);
}

}  // namespace cinch::device::cpu
#endif
