#pragma once

#include "model/settings.h"
#include "model/unit.h"

// The two ends of the model. Each covers its share's rows of the vocabulary.
namespace cinch::model {

void add_embedding(Unit& unit, const ModelSettings& model);

// The head and the loss. So that no logits are kept or computed twice, the forward part of training also computes both
// gradients, and backward only hands one on.
void add_head(Unit& unit, const ModelSettings& model);

}  // namespace cinch::model
