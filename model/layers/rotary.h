#pragma once

#include <optional>

#include "model/settings.h"
#include "model/unit.h"

// RoPE, and the tokens' positions.
namespace cinch::model {

// There are none unless there are documents, a cache or context parallelism.
std::optional<Ref> positions_of(const Unit& unit);

// A phase whose op takes those positions last, or an empty tensor.
template <typename Op, typename... Refs>
Phase with_positions(const Unit& unit, const char* name, Op op, const Refs&... refs) {
  if (const std::optional<Ref> positions = positions_of(unit)) return phase(name, op, refs..., *positions);
  return phase(
      name, [op](const Pass& pass, auto... tensors) { op(pass, tensors..., device::Tensor{}); }, refs...);
}

// The cosines and sines of device::Rope. Layers share a table if all that defines it is equal.
Table rope_angles(const Rope& rope, int64_t positions, int64_t head_size);

// Forward moves heads from `in` to `out`, applying RoPE to the first `rotated`; backward moves their gradients back.
void add_rope(Unit& unit, const Activation& in, const Activation& out, const Ref& angles, int64_t heads,
              int64_t rotated);

}  // namespace cinch::model
