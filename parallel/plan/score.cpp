#include "parallel/plan/score.h"

#include <algorithm>
#include <cmath>

namespace cinch::parallel {
namespace {

// A speed-up must be worth what it brings along: memory, messages, or a picture that is harder to read. All of it
// together costs less than 1.5%.
double complexity_penalty(const Layout& layout) {
  constexpr double kMost = 0.011;
  const double sum = 0.008 * std::log2(static_cast<double>(layout.micro_batch)) +
                     0.003 * std::abs(std::log2(static_cast<double>(layout.in_flight) / layout.pipeline())) +
                     0.002 * (layout.chunks - 1) + 0.002 * static_cast<int>(layout.spread()) +
                     (layout.defers_weights() ? 0.001 : 0) +
                     (layout.ranks_per_replica() * layout.lockstep() > 1 ? 0.004 : 0) +
                     (layout.context > 1 ? 0.002 : 0) + (layout.sequence ? 0.001 : 0);
  return 1 + kMost * sum / (kMost + sum) + (layout.shard_weights > 1 ? 0.004 : 0);
}

}  // namespace

double score(const Candidate& candidate) {
  return candidate.fits ? candidate.seconds * complexity_penalty(candidate.layout) : kOverflow * candidate.fullness;
}

// A machine's description may make a step take no time.
double log_of(double value) { return std::log(std::max(value, 1e-30)); }

double log_score(const Layout& layout, double seconds) { return log_of(seconds * complexity_penalty(layout)); }

bool is_overflow(double logarithm) { return logarithm > std::log(kSlowest); }

}  // namespace cinch::parallel
