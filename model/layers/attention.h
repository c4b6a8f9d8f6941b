#pragma once

#include <functional>
#include <optional>

#include "model/settings.h"
#include "model/unit.h"

namespace cinch::model {

// Attention proper, on rotated and padded heads. Under context parallelism a layer has several, each for some of its
// heads and rows.
struct AttentionCore {
  device::Heads heads;
  Activation qkv, out;
  Ref log_sums;
};

// Where a residual design may join in. Each may be empty.
struct AttentionTap {
  std::optional<Range> queries;  // The tensor-parallel rank's heads, in place of an even part.
  std::function<void(const Activation& keys, const Activation& values)> projected;  // Just before RoPE.
  std::function<void(const AttentionCore& core, const std::function<void()>& add_core)> around;

  void add(const AttentionCore& core, const std::function<void()>& add_core) const {
    around ? around(core, add_core) : add_core();
  }
};

// A branch: it maps `in` [T, W] to this rank's partial sum of `out` [T, W], and back, and knows nothing of the residual
// design around it. Split by query head. A key/value head is held by every tensor-parallel rank that uses it.
void add_attention(Unit& unit, const ModelSettings& model, int64_t layer, const Activation& in, const Activation& out,
                   const AttentionTap& tap);

}  // namespace cinch::model
