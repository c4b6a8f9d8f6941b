// The operations that change the count of layers.
#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/text.h"
#include "tools/grow/growth_operators.h"

namespace cinch::tools::grow {
namespace {

// What a new layer is made of.
struct Origin {
  enum Way { Kept, Glued, FirstPart, SecondPart, New };

  Way way = Kept;
  int64_t layer = 0;  // The first of a glued pair, or the one that a new layer follows.
};

// What a layer's tensor is to the channels of its branch.
enum class Part { Up, UpBias, Down, DownBias, Norm, Router, Other };

Part part_of(const std::string& rest) {
  if (rest.ends_with("layernorm.weight")) return Part::Norm;
  if (rest == "mlp.gate.weight") return Part::Router;
  const bool is_down = rest.find(".o_proj.") != std::string::npos || rest.find(".down_proj.") != std::string::npos;
  if (rest.ends_with("_proj.bias")) return is_down ? Part::DownBias : Part::UpBias;
  if (rest.ends_with("_proj.weight")) return is_down ? Part::Down : Part::Up;
  return Part::Other;
}

std::string norm_of(const std::string& rest) {
  const bool of_attention = rest.starts_with("self_attn.") || rest.starts_with("input_");
  return of_attention ? "input_layernorm.weight" : "post_attention_layernorm.weight";
}

// The box of this size in the last corner of `outer`.
Box at_end(const Box& box, const Box& outer) {
  return {box.rows.shifted(outer.rows.end - box.rows.end), box.cols.shifted(outer.cols.end - box.cols.end)};
}

// LNS divides a norm's output by the root of its layer's number. This makes up for a move.
double move_factor(const model::ModelSettings& model, int64_t from, int64_t to) {
  return model.residual == "lns" ? std::sqrt(static_cast<double>(to + 1) / static_cast<double>(from + 1)) : 1;
}

// Whether a branch sees the same input in a layer as in the next.
bool shares_norm(const Source& before, int64_t layer, const std::string& rest) {
  const Place norm{layer, norm_of(rest)};
  if (!before.blueprint.parameters().contains(norm.in_layer(layer))) return true;
  return move_factor(before.blueprint.model(), layer, layer + 1) == 1 &&
         before.have_same_weights(norm.in_layer(layer), norm.in_layer(layer + 1));
}

std::vector<Patch> glued(const Source& before, const Place& place, const Box& whole, int64_t first) {
  const Part part = part_of(place.rest);
  const bool folds = (part == Part::Up || part == Part::Norm) && !shares_norm(before, first, place.rest);
  std::vector<Patch> patches;
  for (const int64_t layer : {first, first + 1}) {
    const std::string source = place.in_layer(layer);
    if (layer > first && part == Part::Other) break;
    const Box old = before.blueprint.whole(source);
    Patch& patch = patches.emplace_back(Patch{layer == first ? old : at_end(old, whole), source, old});
    if (folds) patch.gain = Place{layer, norm_of(place.rest)}.in_layer(layer);
    if (part == Part::Up && folds) {
      patch.scales = Scales::of_copies(1, move_factor(before.blueprint.model(), layer, place.layer));
    } else if (folds) {
      // A checkpoint has one step count, so the new gain cannot start Adam afresh. Its gradient is the sum of the old
      // ones times their gains, and that gives a second moment which keeps its first steps as short.
      patch.scales = {0, 0, 1};
      patch.inverted = true;
    } else if (part == Part::Norm || part == Part::Router || part == Part::DownBias) {
      patch.scales = {layer == first || part == Part::DownBias ? 1.0 : 0.0, 0.5, 0.5};
    }
  }
  if (part == Part::Norm && folds) patches.push_back({.to = whole, .scales = {.variance = 0}});
  return patches;
}

// Its output starts as zero. Behind a norm that would not last a step, so there the gain is what starts as zero.
Patch fresh(const model::ModelSettings& model, const Place& place, const Box& whole, int64_t layer) {
  const Part part = part_of(place.rest);
  const bool is_zero = model.residual == "sandwich" ? place.rest.ends_with("post_norm.weight")
                                                    : part == Part::Down || part == Part::DownBias;
  return {.to = whole, .source = place.in_layer(layer), .scales = {.weights = is_zero ? 0.0 : 1.0}};
}

std::vector<Patch> patches_of(const Source& before, const Place& place, const Box& whole, const Origin& origin) {
  const model::ModelSettings& model = before.blueprint.model();
  if (origin.way == Origin::Glued) return glued(before, place, whole, origin.layer);
  if (origin.way == Origin::New) return {fresh(model, place, whole, origin.layer)};
  Patch patch{whole, place.in_layer(origin.layer), whole};
  if (origin.way == Origin::SecondPart) patch.from = at_end(whole, before.blueprint.whole(patch.source));
  const Part part = part_of(place.rest);
  if (part == Part::Norm) patch.scales = Scales::of_copies(1, move_factor(model, origin.layer, place.layer));
  if (part != Part::DownBias || origin.way != Origin::FirstPart) return {patch};
  patch.scales.weights = 0;
  return {patch, {.to = whole, .scales = {0, 0, 0}}};
}

// The new layers, in order.
struct Stack {
  std::vector<Layer> layers;
  std::vector<Origin> origins;

  void add(const Layer& layer, Origin::Way way, int64_t from) {
    layers.push_back(layer);
    origins.push_back({way, from});
  }
};

Growth assemble(const Source& before, const Operation& operation, const Stack& stack) {
  Growth growth = start_growth(before.blueprint, operation, {before.blueprint.model().width, stack.layers});
  for (const auto& [name, parameter] : growth.blueprint.parameters()) {
    const Place place = Place::of(name);
    const Box whole = parameter.shape.whole();
    growth.patches[name] = place.layer < 0 ? std::vector{Patch{whole, name, whole}}
                                           : patches_of(before, place, whole, stack.origins[place.layer]);
  }
  return growth;
}

void require_design(const Source& before, const Operation& operation, const Keys& designs, const char* reason) {
  require_branches(before.blueprint, operation);
  const std::string& design = before.blueprint.model().residual;
  if (std::find(designs.begin(), designs.end(), design) != designs.end()) return;
  operation.refuse(fmt::format("under model.residual = {} {}, as it is under {}; append or clone channels instead",
                               design, reason, join(designs, ", ")));
}

void require_sums(const Source& before, const Operation& operation) {
  require_design(before, operation, {"pre_ln", "lns"},
                 "what layers add to the stream is not a plain sum over channels");
}

void check_pair(const Source& before, const Operation& operation, const std::vector<Layer>& layers, int64_t index) {
  const auto require_equal = [&](const char* what, int64_t first, int64_t second) {
    if (first == second) return;
    operation.refuse(fmt::format("layers {} and {} differ in {}, {} and {}; name only pairs that agree", index,
                                 index + 1, what, first, second));
  };
  require_equal("width", layers[index].width, layers[index + 1].width);
  require_equal("head size", layers[index].head_size, layers[index + 1].head_size);
  require_equal("query heads per key/value head", layers[index].group(), layers[index + 1].group());
  const Place router{index, "mlp.gate.weight"};
  if (before.blueprint.model().experts == 0) return;
  if (shares_norm(before, index, router.rest) &&
      before.have_same_weights(router.in_layer(index), router.in_layer(index + 1))) {
    return;
  }
  operation.refuse(
      fmt::format("layers {} and {} route tokens to their experts differently; with model.moe, only the parts of a "
                  "split can be glued, before they are trained",
                  index, index + 1));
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

Growth glue(const Source& before, const Operation& operation) {
  require_sums(before, operation);
  operation.amounts();
  const std::vector<Layer> layers = before.blueprint.shape().layers;
  const int64_t count = std::ssize(layers);
  std::vector<bool> named = operation.layers(count);
  for (int64_t index = 0; index < count && operation.names_all(); ++index) {
    named[index] = index % 2 == 0 && (index + 1 < count || count == 1);
  }
  Stack stack;
  for (int64_t index = 0; index < count; ++index) {
    if (!named[index]) {
      stack.add(layers[index], Origin::Kept, index);
      continue;
    }
    if (index + 1 == count) operation.refuse(fmt::format("no layer follows layer {}; name the first of a pair", index));
    if (named[index + 1]) {
      operation.refuse(fmt::format("layer {} is in two pairs; name the first of each, or glue again", index + 1));
    }
    check_pair(before, operation, layers, index);
    stack.add(combined(layers[index], layers[index + 1], 1), Origin::Glued, index);
    ++index;
  }
  return assemble(before, operation, stack);
}

Growth split(const Source& before, const Operation& operation) {
  require_sums(before, operation);
  const std::vector<Layer> layers = before.blueprint.shape().layers;
  const std::vector<bool> named = operation.layers(std::ssize(layers));
  Stack stack;
  for (int64_t index = 0; index < std::ssize(layers); ++index) {
    if (!named[index]) {
      stack.add(layers[index], Origin::Kept, index);
      continue;
    }
    const Layer first = first_part(operation, layers[index], index);
    stack.add(first, Origin::FirstPart, index);
    stack.add(combined(layers[index], first, -1), Origin::SecondPart, index);
  }
  return assemble(before, operation, stack);
}

Growth append_layers(const Source& before, const Operation& operation) {
  // Settings refuse far fewer. This keeps their lists short.
  constexpr size_t kMostLayers = 1 << 14;
  require_design(before, operation, {"pre_ln", "lns", "sandwich", "hc"},
                 "a layer that adds nothing is not the same as none");
  const std::vector<Layer> layers = before.blueprint.shape().layers;
  const int64_t amount = operation.amounts().front();
  const std::vector<bool> named = operation.layers(std::ssize(layers));
  Stack stack;
  for (int64_t index = 0; index < std::ssize(layers); ++index) {
    stack.add(layers[index], Origin::Kept, index);
    for (int64_t added = 0; added < amount && named[index]; ++added) stack.add(layers[index], Origin::New, index);
    if (stack.layers.size() > kMostLayers) operation.refuse("that is far over the limit of model.layers; add fewer");
  }
  return assemble(before, operation, stack);
}

}  // namespace cinch::tools::grow
