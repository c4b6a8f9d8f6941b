// The operations that keep the layers. Which axes of a tensor they widen follows from its two shapes: rows are outputs,
// and the columns of any matrix but the embedding are inputs.
#include "tools/grow/operation.h"

namespace cinch::tools::grow {
namespace {

bool is_matrix(const Parameter& parameter) { return parameter.shape.dims.size() == 2; }

void require_heads(const ModelSizes& shape, const Operation& operation) {
  if (shape.layers.front().heads == 0) operation.refuse("the model has no attention; grow its MLP units instead");
}

// The copies lie one after the other. MoDA's list holds keys and then values, which double each on their own.
std::vector<Mapping> cloned_channels(const Parameter& parameter, const Box& old) {
  const std::string& name = parameter.shape.name;
  const Box whole = parameter.shape.whole();
  if (whole == old) return {{old, name, old}};
  if (whole.cols != old.cols) {
    const Scales scales = Scales::of_copies(2, is_matrix(parameter) ? 0.5 : 1);
    const int sign = is_matrix(parameter) ? 1 : 0;
    const Box second{old.rows, old.cols.shifted(old.cols.end)};
    return {{.to = old, .source = name, .from = old, .scales = scales, .noise_sign = sign},
            {.to = second, .source = name, .from = old, .scales = scales, .noise_sign = -sign}};
  }
  const int64_t parts = parameter.role == Role::DepthKeysValues ? 2 : 1;
  std::vector<Mapping> mappings(2 * parts);
  for (int64_t i = 0; i < 2 * parts; ++i) {
    mappings[i] = {{shard(whole.rows.end, 2 * parts, i), old.cols},
                   name,
                   {shard(old.rows.end, parts, i / 2), old.cols},
                   Scales::of_copies(2, 1)};
  }
  return mappings;
}

// What the clone of the stream multiplies a tensor by. The logits' multiplier may make up for the doubled sum, and
// `head` is the factor that it leaves.
double stream_factor(const Parameter& parameter, const Box& old, const model::ModelSettings& model, double head) {
  if (parameter.role == (model.tie_embeddings ? Role::FinalNormWeight : Role::Head)) return head;
  const bool sums = is_matrix(parameter) ? parameter.role != Role::Embedding : parameter.role == Role::SourceQuery;
  return sums && parameter.shape.whole().cols != old.cols ? 0.5 : 1;
}

}  // namespace

void require_branches(const SourceModel& before, const Operation& operation) {
  if (before.architecture.model().kind != model::Kind::PlainMlp) return;
  operation.refuse(
      "model.kind = plain_mlp has no residual branches; only --clone-stream applies, and doubles its widths");
}

void require_separate_heads(const SourceModel& before, const Operation& operation) {
  if (before.architecture.model().qk_norm != model::QkNorm::Projection) return;
  operation.refuse(
      "under model.qk_norm = projection, each head depends on which others its layer has; use --clone-heads or "
      "--append-layers");
}

Growth append_channels(const SourceModel& before, const Operation& operation) {
  require_branches(before, operation);
  ModelSizes shape = before.architecture.shape();
  const int64_t amount = operation.amounts().front();
  const std::vector<bool> named = operation.layers(std::ssize(shape.layers));
  const bool of_heads = operation.kind.channels == Operator::kHeads;
  if (of_heads) require_heads(shape, operation);
  if (of_heads) require_separate_heads(before, operation);
  if (of_heads && before.architecture.model().residual == "moda") {
    operation.refuse("under model.residual = moda all layers share their heads' keys; use --clone-heads");
  }
  for (size_t index = 0; index < named.size(); ++index) {
    Layer& layer = shape.layers[index];
    if (!named[index]) continue;
    if (of_heads && amount % layer.group() != 0) {
      operation.refuse(fmt::format("in layer {0}, {1} query heads share each key/value head; add a multiple of {1}",
                                   index, layer.group()));
    }
    if (of_heads) layer.kv_heads += amount / layer.group();
    (of_heads ? layer.heads : layer.units) += amount;
  }
  Growth growth{before.architecture.reshaped(shape, operation.name())};
  for (const auto& [name, parameter] : growth.architecture.parameters()) {
    const Box old = before.architecture.whole(name);
    const Box whole = parameter.shape.whole();
    growth.mappings[name] = {
        {old, name, old},
        {.to = {{old.rows.end, whole.rows.end}, whole.cols}, .source = name},
        {.to = {old.rows, {old.cols.end, whole.cols.end}}, .source = name, .scales = {.weights = 0}}};
  }
  return growth;
}

Growth clone_channels(const SourceModel& before, const Operation& operation) {
  require_branches(before, operation);
  ModelSizes shape = before.architecture.shape();
  if (operation.kind.channels == Operator::kHeads) require_heads(shape, operation);
  for (Layer& layer : shape.layers) {
    if (operation.kind.channels != Operator::kHeads) layer.units *= 2;
    if (operation.kind.channels == Operator::kUnits) continue;
    layer.heads *= 2;
    layer.kv_heads *= 2;
  }
  Growth growth{before.architecture.reshaped(shape, operation.name())};
  for (const auto& [name, parameter] : growth.architecture.parameters()) {
    growth.mappings[name] = cloned_channels(parameter, before.architecture.whole(name));
  }
  return growth;
}

// Coordinate i becomes 2i and 2i + 1, so that a narrow layer still reads the first ones.
Growth clone_stream(const SourceModel& before, const Operation& operation) {
  ModelSizes shape = before.architecture.shape();
  shape.width *= 2;
  for (Layer& layer : shape.layers) layer.width *= 2;
  Growth growth{before.architecture.reshaped(shape, operation.name())};
  const model::ModelSettings& model = growth.architecture.model();
  const double head = 0.5 * model.scaling.width_mult / before.architecture.model().scaling.width_mult;
  if (model.tie_embeddings && head != 1 && !(model.final_norm && model.widths.back() >= model.width)) {
    operation.refuse(
        "with model.tie_embeddings only the final norm can halve the logits, and it is absent or narrower than "
        "model.width; clone the channels instead, or train with untied embeddings or under another model.scaling.kind");
  }
  for (const auto& [name, parameter] : growth.architecture.parameters()) {
    const Box old = before.architecture.whole(name);
    const Box whole = parameter.shape.whole();
    const bool reads_both = is_matrix(parameter) && whole.cols != old.cols && parameter.role != Role::Embedding;
    growth.mappings[name] = {
        {.to = whole,
         .source = name,
         .from = old,
         .scales = Scales::of_copies(whole.size() / old.size(), stream_factor(parameter, old, model, head)),
         .noise_sign = reads_both ? 1 : 0}};
  }
  return growth;
}

}  // namespace cinch::tools::grow
