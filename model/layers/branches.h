#pragma once

#include <functional>
#include <optional>
#include <string>

#include "model/probe.h"
#include "model/settings.h"
#include "model/unit.h"

// The branches of a half layer. Each maps `in` [T, W] to its share's partial sum of `out` [T, W], and back, and knows
// nothing of the residual design around it.
namespace cinch::model {

// The prefix of the names of a layer's tensors, ending in a dot.
std::string layer_prefix(int64_t layer);

// Attention proper, on rotated and padded heads.
struct AttentionCore {
  device::Heads heads;
  Activation qkv, out;
  Ref log_sums;
};

// Where a residual design may join in. Each may be empty.
struct AttentionTap {
  std::optional<Range> queries;  // The share's heads, in place of an even part.
  std::function<void(const Activation& keys, const Activation& values)> projected;  // Before the rotation.
  std::function<void(const AttentionCore& core, const std::function<void()>& add_core)> around;
};

// Split by query head. A key/value head is held by every share that uses it.
void add_attention(Unit& unit, const ModelSettings& model, int64_t layer, const Activation& in, const Activation& out,
                   const AttentionTap& tap);

// Split by inner column.
Hidden add_mlp(Unit& unit, const ModelSettings& model, int64_t layer, const Activation& in, const Activation& out);

}  // namespace cinch::model
