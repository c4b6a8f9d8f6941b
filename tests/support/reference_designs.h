#pragma once

#include <functional>

#include "tests/support/reference_model.h"

namespace cinch::test {

// The bare attention or MLP of sublayer k.
using ReferenceBranch = std::function<Matrix(int64_t k, const Matrix& input)>;

// From the embedding, padded to the widest layer, to the head's input, likewise: the designs' equations as they are
// written, with none of the units' rearrangements. Pre-LN and MoDA, whose difference lies in the branch, are not here.
Matrix reference_design(const model::ModelSettings& model, const Tensors& weights, const Matrix& embedding,
                        const ReferenceBranch& branch);

// Of the logits [4, 4] of one token.
Matrix sinkhorn(Matrix logits);

}  // namespace cinch::test
