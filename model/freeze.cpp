#include "model/freeze.h"

#include <algorithm>
#include <map>

#include "model/layers/linear.h"
#include "model/layers/vocabulary.h"
#include "model/model.h"

namespace cinch::model {
namespace {

bool is_frozen_gradient(const Unit& unit, const Ref& ref) {
  return ref.space == Ref::Space::WeightGradient && unit.weights[ref.index].is_frozen;
}

// A kernel that gives a small weight's gradient along with its input's adds the former to a buffer that nothing reads.
std::vector<Phase> without_frozen_gradients(Unit& unit, std::vector<Phase> phases) {
  std::vector<Phase> kept;
  for (Phase& phase : phases) {
    if (is_frozen_gradient(unit, phase.operands[0])) continue;
    for (Ref& ref : phase.operands) {
      if (!is_frozen_gradient(unit, ref)) continue;
      ref = unit.statistics(ref.width(), ref.box.rows.size());
      kept.push_back(zero_phase(ref));
    }
    kept.push_back(std::move(phase));
  }
  return kept;
}

// Those that only prepared the operand of a gradient that is gone.
void drop_unused_results(std::vector<Phase>& phases) {
  std::set<int> read;
  for (auto at = std::ssize(phases) - 1; at >= 0; --at) {
    const Ref result = phases[at].operands[0];
    if (result.space == Ref::Space::Buffer && !read.contains(result.index)) {
      phases.erase(phases.begin() + at);
      continue;
    }
    for (const Ref& ref : phases[at].operands) {
      if (ref.space == Ref::Space::Buffer) read.insert(ref.index);
    }
  }
}

// A weight's gradient costs as much as its forward matmul.
int64_t frozen_matmul_flops(const Unit& unit, const ModelSettings& model) {
  std::map<int, int64_t> live_inputs;  // By weight.
  for (const Phase& phase : unit.forward) {
    const std::optional<LinearOperands> linear = linear_of(phase);
    if (linear && linear->weight.space == Ref::Space::Weight && unit.weights[linear->weight.index].is_frozen)
      live_inputs[linear->weight.index] = linear->weight.width();
  }
  int64_t flops = 0;
  for (const auto& [index, inputs] : live_inputs) {
    const Weight& weight = unit.weights[index];
    int64_t values = 0;
    for (const WeightPart& part : weight.parts) values += part.box.rows.size() * std::min(part.box.cols.size(), inputs);
    flops += 2 * (weight.of_experts ? values * model.top_k / model.experts : values);
  }
  return flops;
}

}  // namespace

std::set<std::string> frozen_weights(const ModelSettings& model,
                                     const std::function<bool(const Parameter&)>& is_frozen) {
  std::set<std::string> names;
  for (const Unit& unit : build_units(model, {})) {
    for (const Weight& weight : unit.weights) {
      if (!std::ranges::all_of(weight.parts, is_frozen, &WeightPart::parameter)) continue;
      for (const WeightPart& part : weight.parts) names.insert(part.parameter.shape.name);
    }
  }
  return names;
}

void freeze(Unit& unit, const ModelSettings& model) {
  if (model.frozen == nullptr) return;
  for (Weight& weight : unit.weights)
    weight.is_frozen = model.frozen->contains(weight.parts.front().parameter.shape.name);
  for (std::vector<Phase>* phases : {&unit.forward, &unit.backward, &unit.weight_gradient})
    *phases = without_frozen_gradients(unit, std::move(*phases));
  drop_unused_results(unit.weight_gradient);
  unit.frozen_flops = frozen_matmul_flops(unit, model);
}

void freeze(std::span<Unit> units, const ModelSettings& model) {
  // A spread embedding's weights are in units of their own, so it goes by its name.
  bool needs_gradient = model.frozen == nullptr || !model.frozen->contains(kEmbeddingName);
  for (Unit& unit : units) {
    freeze(unit, model);
    needs_gradient = needs_gradient || !std::ranges::all_of(unit.weights, &Weight::is_frozen);
    if (needs_gradient) continue;
    unit.backward.clear();
    unit.weight_gradient.clear();
    unit.frozen_flops = 2 * (unit.flops - unit.skipped_flops);
  }
}

}  // namespace cinch::model
