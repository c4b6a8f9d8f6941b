#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "device/backend.h"
#include "parallel/runtime/eager_runner.h"

namespace cinch::train {

struct Disagreement {
  std::string text;         // The op, its unit, and what went wrong.
  bool of_experts = false;  // The op has the experts' matrices among its operands.
};

// Runs units on two back ends, a phase at a time. Both start each phase from the reference's values, so no rounding is
// carried on, no choice of a router sends the two apart, and the first op that differs is the one at fault.
struct Comparison {
  device::Backend& reference;
  device::Backend& tested;
  const parallel::TokenBatch& batch;
  std::function<void()> after_op;

  // Forward, backward and weight gradients, on random weights and a random stream.
  std::optional<Disagreement> run(const model::Unit& unit) const;
};

}  // namespace cinch::train
