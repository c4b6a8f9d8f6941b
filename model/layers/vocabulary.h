#pragma once

#include "model/settings.h"
#include "model/unit.h"

// The two ends of the model. Each covers its tensor-parallel rank's rows of the vocabulary.
namespace cinch::model {

inline constexpr const char* kEmbeddingName = "model.embed_tokens.weight";

void add_embedding(Unit& unit, const ModelSettings& model);

// The head and the loss. So that no logits are kept or computed twice, the forward part of training also computes both
// gradients, and backward only hands one on. With a cache, it leaves the last token's logits in a table instead.
void add_head(Unit& unit, const ModelSettings& model);

// The head alone, on one tensor-parallel rank. Returns all logits, [T, V] f32.
Ref add_logits(Unit& unit, const ModelSettings& model);

// When the vocabulary is spread over the pipeline, each pipeline rank has some rows of both ends, and the ends of the
// layers keep only a junction: the place where the embedding's parts are summed, or from which the head's parts read.
struct VocabularyPart {
  Range rows;
  int64_t first_rank = 0;  // Of this part's ranks, among those of all parts.
  int64_t all_ranks = 1;
};

void add_junction(Unit& unit, const ModelSettings& model);
void add_embedding_part(Unit& unit, const ModelSettings& model, const VocabularyPart& part);
// It keeps its logits until backward, by when the loss has returned the whole softmax as its "gradient".
void add_head_part(Unit& unit, const ModelSettings& model, const VocabularyPart& part);
void add_loss_of_parts(Unit& unit, int64_t all_ranks);

}  // namespace cinch::model
