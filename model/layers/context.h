#pragma once

#include <array>

#include "model/layers/attention.h"

// Context parallelism. A rank has an early and a late chunk of every sequence, so that all have the same causal work.
namespace cinch::model {

// Their places in the sequence, which has at least two tokens for each of several ranks.
std::array<Range, 2> context_chunks(int64_t sequence, int ranks, int rank);

// `heads` are those of whole sequences. Their keys and values are all-gathered a few heads at a time, while the heads
// before attend. Backward gathers them again, and reduce-scatters their gradients likewise.
void add_context_attention(Unit& unit, const device::Heads& heads, const Activation& qkv, const Activation& attended,
                           const AttentionTap& tap);

}  // namespace cinch::model
