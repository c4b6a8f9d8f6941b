#pragma once

#include <optional>

#include "model/settings.h"
#include "model/unit.h"

// What the model's options do to the projected queries, keys and values of a tensor-parallel rank, in place. Every rank
// holds the whole of these vectors, and has a term of their gradients.
namespace cinch::model {

// `qkv` is [T, (H + 2G) C], without padding.
void add_qkv_biases(Unit& unit, const ModelSettings& model, const device::Heads& heads, const Activation& qkv);

// `qk` is the first H + G heads of that. With `angles`, RoPE follows in the same pass.
void add_qk_norm(Unit& unit, const ModelSettings& model, const device::Heads& heads, const Activation& qk,
                 const std::optional<Ref>& angles);

}  // namespace cinch::model
