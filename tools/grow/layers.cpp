// The operations that change the count of layers.
#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "parallel/runtime/weight_loader.h"
#include "tools/grow/operation.h"

namespace cinch::tools::grow {
namespace {

struct NewLayer {
  enum Way { Kept, Glued, FirstPart, SecondPart, Fresh };

  Layer sizes;
  Way way = Kept;
  int64_t origin = 0;  // The old layer: the first of a glued pair, or the one that a fresh layer follows.
};

// The box of this size in the last corner of `outer`.
Box at_end(const Box& box, const Box& outer) {
  return {box.rows.shifted(outer.rows.end - box.rows.end), box.cols.shifted(outer.cols.end - box.cols.end)};
}

// LNS divides a norm's output by the root of its layer's number. This makes up for a move.
double move_factor(const model::ModelSettings& model, int64_t from, int64_t to) {
  return model.residual == "lns" ? std::sqrt(static_cast<double>(to + 1) / static_cast<double>(from + 1)) : 1;
}

bool is_of_router(Role role) { return role == Role::Router || role == Role::RouterBias; }

bool equals_next_layers(const SourceModel& before, const std::string& tensor) {
  const Parameter& parameter = before.architecture.parameters().at(tensor);
  return std::ranges::all_of(parallel::row_blocks(parameter.shape.whole()), [&](const Box& box) {
    std::vector<float> own(box.size());
    std::vector<float> next(box.size());
    before.read(io::kWeightsState, tensor, box, own);
    before.read(io::kWeightsState, in_layer(parameter, parameter.layer + 1), box, next);
    return own == next;
  });
}

// Whether the branch of a tensor of this layer sees the same input as it does in the next.
bool shares_norm(const SourceModel& before, const std::string& tensor, int64_t layer) {
  const std::string& norm = before.architecture.norm_of(tensor);
  return norm.empty() ||
         (move_factor(before.architecture.model(), layer, layer + 1) == 1 && equals_next_layers(before, norm));
}

std::vector<Mapping> glued(const SourceModel& before, const Parameter& parameter, int64_t first) {
  const Box whole = parameter.shape.whole();
  const Role role = parameter.role;
  const bool is_norm = role == Role::NormWeight;
  const bool folds = (is_branch_input(role) || is_norm) && !shares_norm(before, in_layer(parameter, first), first);
  std::vector<Mapping> mappings;
  for (const int64_t layer : {first, first + 1}) {
    if (layer > first && role == Role::Expansion) break;
    const std::string source = in_layer(parameter, layer);
    const Box old = before.architecture.whole(source);
    Mapping& mapping = mappings.emplace_back(Mapping{layer == first ? old : at_end(old, whole), source, old});
    if (folds) mapping.norm_weight = before.architecture.norm_of(source);
    if (folds && !is_norm) {
      mapping.scales = Scales::of_copies(1, move_factor(before.architecture.model(), layer, parameter.layer));
    } else if (folds) {
      // A checkpoint has one step count, so the new norm weight cannot start Adam afresh. Its gradient is the sum of
      // the old ones times their weights, and that gives a second moment which keeps its first steps as short.
      mapping.scales = {0, 0, 1};
      mapping.inverted = true;
    } else if (is_norm || is_of_router(role) || is_qk_norm_weight(role) || is_output_bias(role)) {
      mapping.scales = {layer == first || is_output_bias(role) ? 1.0 : 0.0, 0.5, 0.5};
    }
  }
  if (is_norm && folds) mappings.push_back({.to = whole, .scales = {.variance = 0}});
  return mappings;
}

// Its output starts as zero. Behind a norm that would not last a step, so there the norm weight is what starts as zero.
Mapping fresh(const model::ModelSettings& model, const Parameter& parameter, int64_t layer) {
  const Role role = parameter.role;
  const bool is_zero = model.residual == "sandwich" || model.norm_after
                           ? role == Role::PostNormWeight
                           : is_branch_output(role) || is_output_bias(role);
  return {.to = parameter.shape.whole(), .source = in_layer(parameter, layer), .scales = {is_zero ? 0.0 : 1.0}};
}

std::vector<Mapping> mappings_of(const SourceModel& before, const Parameter& parameter, const NewLayer& layer) {
  const model::ModelSettings& model = before.architecture.model();
  if (layer.way == NewLayer::Glued) return glued(before, parameter, layer.origin);
  if (layer.way == NewLayer::Fresh) return {fresh(model, parameter, layer.origin)};
  const Box whole = parameter.shape.whole();
  Mapping mapping{whole, in_layer(parameter, layer.origin), whole};
  if (layer.way == NewLayer::SecondPart) mapping.from = at_end(whole, before.architecture.whole(mapping.source));
  const double factor = move_factor(model, layer.origin, parameter.layer);
  if (parameter.role == Role::NormWeight || parameter.role == Role::PostNormWeight)
    mapping.scales = Scales::of_copies(1, factor);
  if (!is_output_bias(parameter.role) || layer.way != NewLayer::FirstPart) return {mapping};
  mapping.scales.weights = 0;
  return {mapping, {.to = whole, .scales = {0, 0, 0}}};
}

// Under depth_mup and completep the branches' multiplier follows the depth, and their outputs make up for its change.
void keep_outputs(const SourceModel& before, Growth& growth) {
  const Scales by = Scales::of_copies(
      1, before.architecture.model().scaling.residual_mult / growth.architecture.model().scaling.residual_mult);
  for (const auto& [name, parameter] : growth.architecture.parameters()) {
    if (!is_branch_output(parameter.role) && !is_output_bias(parameter.role)) continue;
    for (Mapping& mapping : growth.mappings.at(name)) {
      const auto [weights, mean, variance] = mapping.scales;
      mapping.scales = {weights * by.weights, mean * by.mean, variance * by.variance};
    }
  }
}

Growth assemble(const SourceModel& before, const Operation& operation, const std::vector<NewLayer>& layers) {
  ModelSizes shape{before.architecture.model().width};
  for (const NewLayer& layer : layers) shape.layers.push_back(layer.sizes);
  Growth growth{before.architecture.reshaped(shape, operation.name())};
  for (const auto& [name, parameter] : growth.architecture.parameters()) {
    const Box whole = parameter.shape.whole();
    growth.mappings[name] = parameter.layer < 0 ? std::vector{Mapping{whole, name, whole}}
                                                : mappings_of(before, parameter, layers[parameter.layer]);
  }
  keep_outputs(before, growth);
  return growth;
}

void require_design(const SourceModel& before, const Operation& operation, const Keys& designs, const char* reason) {
  require_branches(before, operation);
  const std::string& design = before.architecture.model().residual;
  if (std::ranges::find(designs, design) != designs.end()) return;
  operation.refuse(fmt::format("under model.residual = {} {}, as it is under {}; append or clone channels instead",
                               design, reason, join(designs, ", ")));
}

void require_sums(const SourceModel& before, const Operation& operation) {
  require_design(before, operation, {"pre_ln", "lns"},
                 "what layers add to the stream is not a plain sum over channels");
  if (before.architecture.model().norm_after) {
    operation.refuse(
        "with model.norm_position = after, what layers add to the stream is not a plain sum over channels; "
        "append or clone channels instead");
  }
  require_separate_heads(before, operation);
}

void check_pair(const SourceModel& before, const Operation& operation, const std::vector<Layer>& layers,
                int64_t index) {
  const auto require_equal = [&](const char* what, int64_t first, int64_t second) {
    if (first == second) return;
    operation.refuse(fmt::format("layers {} and {} differ in {}, {} and {}; name only pairs that agree", index,
                                 index + 1, what, first, second));
  };
  require_equal("width", layers[index].width, layers[index + 1].width);
  require_equal("head size", layers[index].head_size, layers[index + 1].head_size);
  require_equal("query heads per key/value head", layers[index].group(), layers[index + 1].group());
  require_equal("window", layers[index].window, layers[index + 1].window);
  if (layers[index].rope != layers[index + 1].rope) {
    operation.refuse(fmt::format("layers {} and {} differ in RoPE; name only pairs that agree", index, index + 1));
  }
  for (const auto& [name, parameter] : before.architecture.parameters()) {
    if (parameter.layer != index) continue;
    if (is_qk_norm_weight(parameter.role) && !equals_next_layers(before, name)) {
      operation.refuse(fmt::format(
          "layers {} and {} differ in their q/k norms, of which a layer's heads share one; with model.qk_norm, "
          "only the parts of a split can be glued, before they are trained",
          index, index + 1));
    }
    if (!is_of_router(parameter.role) || (shares_norm(before, name, index) && equals_next_layers(before, name)))
      continue;
    operation.refuse(
        fmt::format("layers {} and {} route tokens to their experts differently; with model.moe, only the parts of a "
                    "split can be glued, before they are trained",
                    index, index + 1));
  }
}

Layer first_part(const Operation& operation, const Layer& layer, int64_t index) {
  const std::vector<int64_t> amounts = operation.amounts();
  if (layer.heads == 0 && amounts.size() > 1) operation.refuse("the model has no attention; leave out HEADS");
  if (layer.units == 1 || layer.kv_heads == 1) {
    operation.refuse(fmt::format("layer {} has only one {}, and each part needs one; clone or append some first", index,
                                 layer.units == 1 ? "MLP unit" : "key/value head"));
  }
  Layer first = layer;
  first.units = amounts.empty() ? layer.units / 2 : amounts[0];
  first.heads = amounts.size() > 1 ? amounts[1] : layer.kv_heads / 2 * layer.group();
  first.kv_heads = first.heads / layer.group();
  if (first.units >= layer.units) {
    operation.refuse(
        fmt::format("layer {} has {}; give the first part fewer", index, counted(layer.units, "MLP unit")));
  }
  if (layer.heads > 0 && (first.heads >= layer.heads || first.heads % layer.group() != 0)) {
    operation.refuse(
        fmt::format("layer {} has {} query heads in groups of {}; give the first part fewer, in whole groups", index,
                    layer.heads, layer.group()));
  }
  return first;
}

// The channels of `first`, with those of `second` added or, for a negative sign, taken away.
Layer combined(Layer first, const Layer& second, int64_t sign) {
  first.units += sign * second.units;
  first.heads += sign * second.heads;
  first.kv_heads += sign * second.kv_heads;
  return first;
}

}  // namespace

Growth glue(const SourceModel& before, const Operation& operation) {
  require_sums(before, operation);
  operation.amounts();
  const std::vector<Layer> layers = before.architecture.shape().layers;
  const int64_t count = std::ssize(layers);
  std::vector<bool> named = operation.layers(count);
  for (int64_t index = 0; index < count && operation.names_all(); ++index) {
    named[index] = index % 2 == 0 && (index + 1 < count || count == 1);
  }
  std::vector<NewLayer> grown;
  for (int64_t index = 0; index < count; ++index) {
    if (!named[index]) {
      grown.push_back({layers[index], NewLayer::Kept, index});
      continue;
    }
    if (index + 1 == count) operation.refuse(fmt::format("no layer follows layer {}; name the first of a pair", index));
    if (named[index + 1]) {
      operation.refuse(fmt::format("layer {} is in two pairs; name the first of each, or glue again", index + 1));
    }
    check_pair(before, operation, layers, index);
    grown.push_back({combined(layers[index], layers[index + 1], 1), NewLayer::Glued, index});
    ++index;
  }
  return assemble(before, operation, grown);
}

Growth split(const SourceModel& before, const Operation& operation) {
  require_sums(before, operation);
  const std::vector<Layer> layers = before.architecture.shape().layers;
  const std::vector<bool> named = operation.layers(std::ssize(layers));
  std::vector<NewLayer> grown;
  for (int64_t index = 0; index < std::ssize(layers); ++index) {
    if (!named[index]) {
      grown.push_back({layers[index], NewLayer::Kept, index});
      continue;
    }
    const Layer first = first_part(operation, layers[index], index);
    grown.push_back({first, NewLayer::FirstPart, index});
    grown.push_back({combined(layers[index], first, -1), NewLayer::SecondPart, index});
  }
  return assemble(before, operation, grown);
}

Growth append_layers(const SourceModel& before, const Operation& operation) {
  // Settings refuse far fewer. This keeps their lists short.
  constexpr size_t kMostLayers = 1 << 14;
  require_design(before, operation, {"pre_ln", "lns", "sandwich", "hc"},
                 "a layer that adds nothing is not the same as none");
  const std::vector<Layer> layers = before.architecture.shape().layers;
  const int64_t amount = operation.amounts().front();
  const std::vector<bool> named = operation.layers(std::ssize(layers));
  std::vector<NewLayer> grown;
  for (int64_t index = 0; index < std::ssize(layers); ++index) {
    grown.push_back({layers[index], NewLayer::Kept, index});
    for (int64_t added = 0; added < amount && named[index]; ++added)
      grown.push_back({layers[index], NewLayer::Fresh, index});
    if (grown.size() > kMostLayers) operation.refuse("that is far over the limit of model.layers; add fewer");
  }
  return assemble(before, operation, grown);
}

}  // namespace cinch::tools::grow
