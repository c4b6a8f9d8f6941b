#include "model/layers/vocabulary.h"

#include "model/layers/linear.h"

namespace cinch::model {
namespace {

using device::Tensor;

float head_scale(const ModelSettings& model) { return static_cast<float>(1 / model.scaling.width_mult); }

Range own_rows(const Unit& unit, Range rows) { return unit.placement.part_of(rows.size()).shifted(rows.begin); }

Activation embedding_weight(Unit& unit, const ModelSettings& model, Range rows) {
  return unit.weight(
      {{rows_of(model.scaling.matrix(kEmbeddingName, model.vocab, model.width, Role::Embedding), rows)}});
}

Activation head_weight(Unit& unit, const ModelSettings& model, Range rows) {
  if (model.tie_embeddings) return embedding_weight(unit, model, rows);
  return unit.weight(
      {{rows_of(model.scaling.matrix("lm_head.weight", model.vocab, model.head_width(), Role::Head), rows)}});
}

Activation head_input(Unit& unit, const Activation& stream) {
  const Ref value = unit.placement.splits_stream ? unit.buffer(stream.value.width()) : unit.as_activation(stream.value);
  if (unit.placement.splits_stream) unit.forward.push_back(copy_phase(unit.stream_rows(value), stream.value));
  unit.gather_forward(value);
  return {value, unit.buffer(value.width()), value};
}

// The two steps of the loss, for the logits of the vocabulary's rows from `first_row` on.
struct Loss {
  Ref logits, targets;
  int64_t first_row = 0;
  int64_t tensor_rank = 0;

  Phase gather(const Ref& statistics) const {
    const Phase gathering = phase(
        "cross_entropy_statistics",
        [first = first_row, own = tensor_rank](const Pass& pass, Tensor x, Tensor sums, Tensor ids) {
          pass.stream.cross_entropy_statistics({x, sums, ids, first, own});
        },
        logits, statistics, targets);
    return with_opaque(gathering, logits);
  }
  Phase finish(const Ref& statistics, const Ref& losses, double z_loss) const {
    return phase(
        "cross_entropy",
        [first = first_row, own = tensor_rank, z = static_cast<float>(z_loss)](const Pass& pass, Tensor x, Tensor sums,
                                                                               Tensor ids, Tensor out) {
          pass.stream.cross_entropy({x, sums, ids, first, own, z}, out, pass.loss_scale);
        },
        logits, statistics, targets, losses);
  }
};

void add_lookup(Unit& unit, const ModelSettings& model, Range rows, Access access) {
  const Activation weight = embedding_weight(unit, model, rows);
  const Activation stream = unit.slice(kStream, {0, model.width}, access);
  const Ref ids = unit.per_token(Ref::Space::Tokens);
  const auto scale = static_cast<float>(model.scaling.embedding_mult);

  // A sum needs a packed tensor, which a slice is not.
  const bool split = unit.placement.tensor_size > 1;
  const Ref out = split ? unit.stream_buffer(model.width, unit.placement.tokens) : stream.value;
  const Ref dout =
      unit.placement.splits_stream ? unit.stream_buffer(model.width, unit.placement.tokens) : stream.gradient;
  unit.forward.push_back(phase(
      "embed",
      [=](const Pass& pass, Tensor y, Tensor table, Tensor tokens) {
        pass.stream.embed({y, table, tokens, rows.begin, scale});
      },
      out, weight.value, ids));
  unit.reduce_forward(out);
  if (split) unit.forward.push_back(copy_phase(stream.value, unit.stream_rows(out)));
  unit.prepend_backward(phase(
      "embed_backward",
      [=](const Pass& pass, Tensor dtable, Tensor dy, Tensor tokens) {
        pass.stream.embed_backward({dy, dtable, tokens, rows.begin, scale});
      },
      weight.gradient, dout, ids));
  unit.gather_backward(dout);
  if (unit.placement.splits_stream) unit.prepend_backward(copy_phase(unit.stream_rows(dout), stream.gradient));
}

}  // namespace

void add_embedding(Unit& unit, const ModelSettings& model) {
  add_lookup(unit, model, own_rows(unit, {0, model.vocab}), Access::Create);
  unit.flops += model.width;
}

void add_head(Unit& unit, const ModelSettings& model) {
  const Placement& placement = unit.placement;
  const Range rows = own_rows(unit, {0, model.vocab});
  const Activation weight = head_weight(unit, model, rows);
  const Activation stream = unit.slice(kStream, {0, model.head_width()}, Access::Read);
  const Activation in = head_input(unit, stream);
  unit.flops += 2 * weight.value.box.size();
  if (placement.execution.cached_tokens > 0) {
    if (placement.sequence > 1) return;
    const Table table{.name = "logits", .rows = device::kFewRows, .cols = rows.size(), .kind = Table::Kind::Logits};
    const Activation logits{unit.table(table).rows({0, placement.tokens})};
    unit.forward.push_back(Linear{weight, in, logits, head_scale(model)}.forward());
    return;
  }

  const int64_t chunks = ceil_div(placement.tokens, placement.execution.traits().loss_chunk);
  const int64_t longest = ceil_div(placement.tokens, chunks);
  const Ref all_logits = unit.buffer(rows.size(), longest);
  const Ref all_statistics = unit.statistics(device::kLossStatistics * placement.tensor_size, longest);
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const Range tokens = shard(placement.tokens, chunks, chunk);
    const Ref logits = all_logits.rows({0, tokens.size()});
    const Ref statistics = all_statistics.rows({0, tokens.size()});
    const Loss loss{logits, unit.per_token(Ref::Space::Targets).rows(tokens), rows.begin, placement.tensor_rank};
    const Linear linear{weight, in.rows(tokens), {logits, logits, logits}, head_scale(model)};

    unit.forward.push_back(linear.forward());
    unit.forward.push_back(loss.gather(statistics));
    unit.sum_forward(statistics);
    unit.forward.push_back(loss.finish(statistics, unit.per_token(Ref::Space::Losses).rows(tokens), model.z_loss));
    unit.forward.push_back(for_training(linear.input_gradient()));
    unit.forward.push_back(for_training(linear.weight_gradient()));
  }
  unit.prepend_backward(add_phase(stream.gradient, unit.stream_rows(in.gradient)));
  unit.reduce_backward(in.gradient);
}

Ref add_logits(Unit& unit, const ModelSettings& model) {
  const Linear linear{head_weight(unit, model, {0, model.vocab}),
                      head_input(unit, unit.slice(kStream, {0, model.head_width()}, Access::Read)),
                      {unit.statistics(model.vocab)},
                      head_scale(model)};
  unit.forward.push_back(linear.forward());
  unit.flops += 2 * linear.weight.value.box.size();
  return linear.out.value;
}

void add_junction(Unit& unit, const ModelSettings& model) {
  unit.slice(kStream, {0, unit.position < 0 ? model.width : model.head_width()}, Access::Read);
}

void add_embedding_part(Unit& unit, const ModelSettings& model, const VocabularyPart& part) {
  add_lookup(unit, model, own_rows(unit, part.rows), Access::Contribute);
}

void add_head_part(Unit& unit, const ModelSettings& model, const VocabularyPart& part) {
  const Range rows = own_rows(unit, part.rows);
  const Activation weight = head_weight(unit, model, rows);
  const Activation stream = unit.slice(kStream, {0, model.head_width()}, Access::SharedRead);
  const Activation softmax =
      unit.whole_slice(kSoftmax, {0, device::kLossStatistics * part.all_ranks}, Access::Contribute, device::DType::F32);
  const Activation in = head_input(unit, stream);
  const Ref logits = unit.buffer(rows.size());
  const Ref statistics = unit.statistics(softmax.value.width());
  const Loss loss{logits, unit.per_token(Ref::Space::Targets), rows.begin,
                  part.first_rank + unit.placement.tensor_rank};

  unit.prepend_backward(add_phase(stream.gradient, unit.stream_rows(in.gradient)));
  unit.reduce_backward(in.gradient);
  add_linear(unit, {weight, in, {logits, logits, logits}, head_scale(model)});
  unit.forward.push_back(loss.gather(statistics));
  unit.sum_forward(statistics);
  unit.forward.push_back(copy_phase(softmax.value, statistics));
  unit.prepend_backward(loss.finish(softmax.gradient, unit.statistics(1), model.z_loss));
}

void add_loss_of_parts(Unit& unit, int64_t all_ranks) {
  const Activation softmax =
      unit.whole_slice(kSoftmax, {0, device::kLossStatistics * all_ranks}, Access::Read, device::DType::F32);
  // The losses follow from the statistics alone, but the op takes at least one logit.
  const Loss loss{unit.buffer(1), unit.per_token(Ref::Space::Targets)};
  unit.forward.push_back(zero_phase(loss.logits));
  unit.forward.push_back(loss.finish(softmax.value, unit.per_token(Ref::Space::Losses), 0));
  unit.prepend_backward(copy_phase(softmax.gradient, softmax.value));
}

}  // namespace cinch::model
