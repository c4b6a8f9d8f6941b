#include "inference/sampler.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace cinch::inference {

Sampler::Sampler(const Sampling& sampling, std::span<const int32_t> allowed)
    : sampling_(sampling), allowed_(allowed), random_(sampling.seed, "sampling") {
  ensure(!allowed_.empty(), "there is an id to draw");
}

double Sampler::total() const {
  double sum = 0;
  for (const Candidate& candidate : candidates_) sum += candidate.value;
  return sum;
}

void Sampler::keep_top_p() {
  const double all = total();
  // Those under this weigh less than 1 - p together, so they need no sorting.
  const double least = (1 - sampling_.top_p) * all / static_cast<double>(candidates_.size() + 1);
  std::erase_if(candidates_, [&](const Candidate& candidate) { return candidate.value < least; });
  std::sort(candidates_.begin(), candidates_.end());
  size_t kept = 1;
  for (double sum = candidates_[0].value; kept < candidates_.size() && sum < sampling_.top_p * all; ++kept) {
    sum += candidates_[kept].value;
  }
  candidates_.resize(kept);
}

int32_t Sampler::draw(std::span<const float> logits) {
  Candidate best{-INFINITY, 0};
  for (const int32_t id : allowed_) {
    if (!std::isfinite(logits[id]))
      throw RunError("the model gives a logit of {}; take an earlier checkpoint", logits[id]);
    if (logits[id] > best.value) best = {logits[id], id};
  }
  if (sampling_.temperature == 0) return best.id;
  candidates_.resize(allowed_.size());
  std::ranges::transform(allowed_, candidates_.begin(), [&](int32_t id) { return Candidate{logits[id], id}; });
  if (sampling_.top_k > 0 && sampling_.top_k < std::ssize(candidates_)) {
    std::partial_sort(candidates_.begin(), candidates_.begin() + sampling_.top_k, candidates_.end());
    candidates_.resize(sampling_.top_k);
  }
  for (Candidate& candidate : candidates_)
    candidate.value = std::exp((candidate.value - best.value) / sampling_.temperature);
  if (sampling_.top_p < 1) keep_top_p();

  double left = random_.uniform(drawn_++) * total();
  for (const Candidate& candidate : candidates_) {
    left -= candidate.value;
    if (left < 0) return candidate.id;
  }
  return best.id;  // Rounding left something over.
}

}  // namespace cinch::inference
