#pragma once

#include "model/unit.h"

namespace cinch::model {

// out = scale * in * weight^T. But for the experts', every matmul with a weight is one of these three phases.
struct Linear {
  Activation weight;  // [O, I]
  Activation in;      // [T, I]
  Activation out;     // [T, O]
  float scale = 1;

  Phase forward(bool accumulate = false) const;
  Phase input_gradient(bool accumulate = false) const;
  Phase weight_gradient() const;  // Accumulates, from `in.saved`.
};

// For analyses: the operands of a layer's forward matmul, an expert's included, or nothing for any other phase.
struct LinearOperands {
  Ref out, in, weight;
};
std::optional<LinearOperands> linear_of(const Phase& phase);
// Marks a phase whose first operands are those.
Phase as_linear(Phase matmul);

// Adds the three phases to the unit's three parts, for the whole of one of its weights. Only the first `live_inputs`
// columns of the input can differ from zero; the rest are left out of the matmuls, and get a zero gradient.
void add_linear(Unit& unit, const Linear& linear, int64_t live_inputs);
inline void add_linear(Unit& unit, const Linear& linear) { add_linear(unit, linear, linear.in.value.width()); }

// A tensor-parallel rank's rows, or columns, of a parameter.
inline WeightPart rows_of(const Parameter& parameter, Range rows) {
  return {parameter, {rows, parameter.shape.whole().cols}};
}
inline WeightPart cols_of(const Parameter& parameter, Range cols) {
  return {parameter, {parameter.shape.whole().rows, cols}};
}
inline WeightPart whole_of(const Parameter& parameter) { return {parameter, parameter.shape.whole()}; }
inline Weight replicated(const Parameter& parameter) { return {{whole_of(parameter)}, true}; }

}  // namespace cinch::model
