#pragma once

#include "model/unit.h"

// Attention with Execution::cached_tokens.
namespace cinch::model {

// No pass over a cache takes more tokens of one sequence.
inline constexpr int64_t kLongestCachedPass = 256;

// How many of a sequence's tokens a layer keeps. With a window they may be fewer than all, and then lie in a ring,
// which has room for a pass besides, since a pass writes all its keys before it reads any.
int64_t kept_tokens(int64_t cached_tokens, int64_t window);

// The pass appends its keys and values to the layer's cache, and attends to what is there.
void add_cached_sdpa(Unit& unit, const device::Heads& heads, const Activation& qkv, const Activation& attended,
                     const Ref& log_sums);

}  // namespace cinch::model
