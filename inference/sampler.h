#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/random.h"

namespace cinch::inference {

// The logits are divided by the temperature, then cut to the top k, and then to the top p of what is left.
struct Sampling {
  double temperature = 1;  // Zero takes the likeliest.
  int64_t top_k = 0;       // Zero for all.
  double top_p = 1;
  uint64_t seed = 0;
};

// Draws ids on the host. Of equal logits, the lower id ranks first.
class Sampler {
 public:
  // It draws none but the `allowed` ids, which are in order and must outlive it.
  Sampler(const Sampling& sampling, std::span<const int32_t> allowed);

  // A logit that is not finite is a RunError.
  int32_t draw(std::span<const float> logits);

 private:
  struct Candidate {
    double value;  // Its logit, and then its weight.
    int32_t id;

    bool operator<(const Candidate& other) const { return value != other.value ? value > other.value : id < other.id; }
  };

  double total() const;
  void keep_top_p();

  Sampling sampling_;
  std::span<const int32_t> allowed_;
  Random random_;
  uint64_t drawn_ = 0;
  std::vector<Candidate> candidates_;
};

}  // namespace cinch::inference
