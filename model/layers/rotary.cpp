#include "model/layers/rotary.h"

#include <cmath>

namespace cinch::model {

using device::Tensor;

std::optional<Ref> positions_of(const Unit& unit) {
  const Execution& execution = unit.placement.execution;
  if (!execution.documents && execution.cached_tokens == 0 && unit.placement.context_size == 1) return std::nullopt;
  return unit.per_token(Ref::Space::Positions);
}

Table rope_angles(const Rope& rope, int64_t positions, int64_t head_size) {
  return {fmt::format("rotary angles of {}, base {}, {}", head_size, rope.theta, rope.description()), positions,
          head_size,
          [frequencies = rope.frequencies(head_size), factor = rope.attention_factor](int64_t position, int64_t col) {
            const int64_t half = std::ssize(frequencies);
            const double angle = static_cast<double>(position) * frequencies[col % half];
            return static_cast<float>(factor * (col < half ? std::cos(angle) : std::sin(angle)));
          }};
}

void add_rope(Unit& unit, const Activation& in, const Activation& out, const Ref& angles, int64_t heads,
              int64_t rotated) {
  const auto rotation = [&](const Ref& to, const Ref& from, bool inverse) {
    return with_positions(
        unit, "rope",
        [=](const Pass& pass, Tensor y, Tensor x, Tensor table, Tensor positions) {
          pass.stream.rope({y, x, table, heads, rotated, inverse, positions});
        },
        to, from, angles);
  };
  unit.forward.push_back(rotation(out.value, in.value, false));
  unit.prepend_backward(rotation(in.gradient, out.gradient, true));
}

}  // namespace cinch::model
