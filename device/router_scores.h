#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define CINCH_ON_ANY_DEVICE __host__ __device__
#else
#define CINCH_ON_ANY_DEVICE
#endif

namespace cinch::device {

// How one token ranks and weighs its experts in a Routing, on every back end. Sums are in f64: with many equal terms,
// the roundings of f32 would all go one way.
class RouterScores {
 public:
  // `bias` may be null.
  CINCH_ON_ANY_DEVICE RouterScores(const float* logits, const float* bias, int64_t experts, bool normalizes)
      : logits_(logits), bias_(bias), normalizes_(normalizes) {
    if (bias == nullptr && normalizes) return;
    for (int64_t e = 0; e < experts; ++e) largest_ = fmaxf(largest_, logits[e]);
    double sum = 0;
    for (int64_t e = 0; e < experts; ++e) sum += expf(logits[e] - largest_);
    sum_ = static_cast<float>(sum);
  }

  // NaN becomes infinity.
  CINCH_ON_ANY_DEVICE float rank(int64_t expert) const {
    const float score = bias_ == nullptr ? logits_[expert] : share(expert) + bias_[expert];
    return score < INFINITY ? score : INFINITY;
  }

  CINCH_ON_ANY_DEVICE void weigh(float* weights, const int32_t* chosen, int64_t count) const {
    // A bias may have passed over a logit that is NaN.
    if (!normalizes_ || !(sum_ < INFINITY)) {
      for (int64_t k = 0; k < count; ++k) weights[k] = share(chosen[k]);
      return;
    }
    float largest = -INFINITY;
    for (int64_t k = 0; k < count; ++k) largest = fmaxf(largest, logits_[chosen[k]]);
    double sum = 0;
    for (int64_t k = 0; k < count; ++k) sum += weights[k] = expf(logits_[chosen[k]] - largest);
    for (int64_t k = 0; k < count; ++k) weights[k] /= static_cast<float>(sum);
  }

 private:
  CINCH_ON_ANY_DEVICE float share(int64_t expert) const { return expf(logits_[expert] - largest_) / sum_; }

  const float* logits_;
  const float* bias_;
  bool normalizes_;
  float largest_ = -INFINITY;  // These two are of the softmax over all experts, where that is needed.
  float sum_ = 1;
};

}  // namespace cinch::device
