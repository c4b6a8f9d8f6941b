#pragma once

#include "tests/support/runs.h"

namespace cinch::test {

// One for each design but Pre-LN, on the tiny bowtie where the design allows it.
std::vector<Overrides> design_recipes();
// Whole models of three layers, which between them have every kind, activation, and part that may be left out or differ
// by layer. All can be split three ways.
std::vector<Overrides> kind_recipes();

// For a bowtie of any even number of layers. Between them they have every option of attention, the router and the loss.
std::vector<Overrides> option_recipes();

// Writes the tensors of the recipe's model, and returns the recipe starting from them.
Overrides starting_from(const Scratch& scratch, const Overrides& recipe, const Tensors& weights);

// The recipe with noise on its gains and routing parameters, whose symmetric start would hide faults.
Overrides scrambled(const Scratch& scratch, const Overrides& recipe);

// What to hold a gradient's error against: its norm. The routing tensors of a sublayer of HC or mHC share theirs,
// since each sums the same terms, which in some of them all but cancel. So does a key's bias with
// its matrix: only RoPE or a norm keeps the softmax from ignoring it.
double size_of_gradient(const Tensors& gradients, const std::string& name);

}  // namespace cinch::test
