#include "model/vocabulary.h"

#include <algorithm>

#include "model/linear.h"

namespace cinch::model {
namespace {

using device::Tensor;

constexpr const char* kEmbeddingName = "model.embed_tokens.weight";

Activation vocabulary_weight(Unit& unit, const ModelSettings& model, const char* name) {
  const Parameter table = model.scaling.matrix(name, model.vocab, model.width, Role::Vocabulary);
  return unit.weight({{rows_of(table, unit.placement.part_of(model.vocab))}});
}

Phase for_training(Phase phase) {
  phase.training_only = true;
  return phase;
}

}  // namespace

void add_embedding(Unit& unit, const ModelSettings& model) {
  const Activation weight = vocabulary_weight(unit, model, kEmbeddingName);
  const Activation stream = unit.slice(kStream, {0, model.width}, Access::Create);
  const Ref ids = unit.per_token(Ref::Space::Tokens);
  const int64_t first_row = unit.placement.part_of(model.vocab).begin;
  const auto scale = static_cast<float>(model.scaling.embedding_mult);

  // A sum needs a packed tensor, which a slice is not.
  const bool split = unit.placement.shares > 1;
  const Ref out = split ? unit.buffer(model.width) : stream.value;
  unit.forward.push_back(phase(
      [=](const Pass& pass, Tensor y, Tensor table, Tensor tokens) {
        pass.stream.embed({y, table, tokens, first_row, scale});
      },
      out, weight.value, ids));
  unit.sum_forward(out);
  if (split) unit.forward.push_back(copy_phase(stream.value, out));
  unit.prepend_backward(phase(
      [=](const Pass& pass, Tensor dy, Tensor dtable, Tensor tokens) {
        pass.stream.embed_backward({dy, dtable, tokens, first_row, scale});
      },
      stream.gradient, weight.gradient, ids));
  unit.flops += model.width;
}

void add_head(Unit& unit, const ModelSettings& model) {
  const Placement& placement = unit.placement;
  const Activation weight = vocabulary_weight(unit, model, model.tie_embeddings ? kEmbeddingName : "lm_head.weight");
  const Activation stream = unit.slice(kStream, {0, model.width}, Access::Read);
  const Activation in{stream.value, unit.buffer(model.width), stream.value};
  const Range rows = placement.part_of(model.vocab);
  const int64_t own_share = placement.share;

  const int64_t chunks = ceil_div(placement.tokens, placement.execution.loss_chunk());
  const int64_t longest = ceil_div(placement.tokens, chunks);
  const Ref all_logits = unit.buffer(rows.size(), longest);
  const Ref all_statistics = unit.statistics(device::kLossStatistics * placement.shares, longest);
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const Range tokens = share(placement.tokens, chunks, chunk);
    const Ref logits = all_logits.rows({0, tokens.size()});
    const Ref statistics = all_statistics.rows({0, tokens.size()});
    const Ref targets = unit.per_token(Ref::Space::Targets).rows(tokens);
    const Linear linear{
        weight, in.rows(tokens), {logits, logits, logits}, static_cast<float>(1 / model.scaling.width_mult)};

    unit.forward.push_back(linear.forward());
    unit.forward.push_back(phase(
        [=](const Pass& pass, Tensor x, Tensor sums, Tensor ids) {
          pass.stream.cross_entropy_statistics({x, sums, ids, rows.begin, own_share});
        },
        logits, statistics, targets));
    unit.sum_forward(statistics);
    unit.forward.push_back(phase(
        [=](const Pass& pass, Tensor x, Tensor sums, Tensor ids, Tensor losses) {
          pass.stream.cross_entropy({x, sums, ids, rows.begin, own_share}, losses, pass.loss_scale);
        },
        logits, statistics, targets, unit.per_token(Ref::Space::Losses).rows(tokens)));
    unit.forward.push_back(for_training(linear.input_gradient()));
    unit.forward.push_back(for_training(linear.weight_gradient()));
  }
  unit.prepend_backward(add_phase(stream.gradient, in.gradient));
  unit.sum_backward(in.gradient);
  unit.flops += 2 * weight.value.box.size();
}

}  // namespace cinch::model
