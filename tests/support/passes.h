#pragma once

#include "tests/support/runs.h"

// Equalities between passes of the tiny bowtie, with the given overrides, that are run on an executor alone.
namespace cinch::test {

// The positions of documents of these lengths, one after another.
std::vector<int32_t> positions_of(const std::vector<int64_t>& lengths);

// Losses and gradients of packed documents with masked ends, in `layout` on all ranks of `world`, against those of each
// document's unmasked tokens run alone on one CPU. The batch is 4 sequences.
void expect_packed_equals_alone(const Overrides& recipe, const Overrides& layout, distributed::World& world,
                                double tolerance);

// A change of one token changes its own loss, and no bit of those before it.
void expect_causal(const Overrides& recipe);

// The log-probabilities after each of several pieces that extend a cache, on `device`, against a whole pass on the CPU.
void expect_cached_equals_whole(const Overrides& recipe, const Overrides& device, double tolerance,
                                const std::vector<int64_t>& pieces = {1, 1, 66, 1, 3});
// Likewise with a window, and so many tokens that its ring wraps around, both in a prefill and in a decoding step.
void expect_ring_equals_whole(const Overrides& device, double tolerance);

}  // namespace cinch::test
