#pragma once

#include <string>

#include "model/unit.h"

// Biases and activations, as phases.
namespace cinch::model {

// x += bias. Of a sum over the tensor group only one term `adds`, but all have the gradient.
void add_bias(Unit& unit, const Activation& bias, const Activation& x, bool adds = true);

// Returns the activation of that name, of x, which for SwiGLU is the gate and then as many values. Backward works in
// place: x turns into its gradient, and the result's gradient into the result.
Activation add_activation(Unit& unit, const std::string& name, const Ref& x);

}  // namespace cinch::model
