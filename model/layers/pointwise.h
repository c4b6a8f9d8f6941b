#pragma once

#include <string>

#include "model/unit.h"

// Biases and activations, as phases.
namespace cinch::model {

// x += bias
void add_bias(Unit& unit, const Activation& bias, const Activation& x);
// Likewise, where x is a term of a sum over the tensor group. Only one term adds it, but all have the gradient.
void add_output_bias(Unit& unit, const Parameter& bias, const Activation& x);

// Returns the activation of that name, of x, which for SwiGLU is the gate and then as many values. Backward works in
// place: x turns into its gradient, and the result's gradient into the result.
Activation add_activation(Unit& unit, const std::string& name, const Ref& x);

}  // namespace cinch::model
