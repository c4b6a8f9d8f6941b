#include "model/steps.h"

#include "model/layers/expand.h"
#include "model/layers/experts.h"
#include "model/layers/mlp.h"
#include "model/layers/plain.h"
#include "model/layers/vocabulary.h"
#include "model/residual/parts.h"

namespace cinch::model {
namespace {

Parameter final_norm_weight(const ModelSettings& model) {
  return model.scaling.vector("model.norm.weight", model.widths.back(), Role::FinalNormWeight);
}

}  // namespace

ProbedUnit& UnitBuilder::add(std::vector<ProbedUnit>& units, std::string name, int64_t position) const {
  Unit unit{.name = std::move(name), .position = static_cast<int>(position), .placement = placement_};
  if (position >= 0 && position < 2 * model_.layers()) unit.layer = unit.position / 2;
  return units.emplace_back(ProbedUnit{std::move(unit)});
}

std::vector<ProbedUnit> UnitBuilder::embedding() const {
  std::vector<ProbedUnit> units;
  (placement_.spread == Spread::Both ? add_junction : add_embedding)(add(units, "embedding", -1).unit, model_);
  return units;
}

void UnitBuilder::add_sublayer(std::vector<ProbedUnit>& units, int64_t index) const {
  const int64_t layer = index / 2;
  const bool is_mlp = index % 2 == 1;
  const std::string prefix = layer_prefix(layer);
  const int64_t width = model_.widths[layer];
  const Recompute recompute = placement_.execution.recompute;
  ProbedUnit& probed = add(units, prefix + (is_mlp ? "mlp" : "self_attn"), index);
  const auto branch = [&](const Activation& in, const Activation& out, const AttentionTap& tap) {
    probed.probes.branch = out.value;
    if (!is_mlp) return add_attention(probed.unit, model_, layer, in, out, tap);
    probed.probes.hidden = (model_.experts > 0 ? add_experts : add_mlp)(probed.unit, model_, layer, in, out);
  };
  const Sublayer sublayer{
      .index = index,
      .width = width,
      .prefix = probed.unit.name + ".",
      .norm_weight =
          model_.norm_after
              ? post_norm_weight(probed.unit.name + ".", width)
              : model_.scaling.vector(prefix + (is_mlp ? "post_attention_layernorm.weight" : "input_layernorm.weight"),
                                      width, Role::NormWeight,
                                      model_.branch_shape(is_mlp ? BranchType::Mlp : BranchType::Attention, layer)),
      .norm_after = model_.norm_after,
      .recompute = is_mlp ? recompute != Recompute::None : recompute == Recompute::Full,
      .branch = branch,
      .intervention = intervention_,
      .probes = &probed.probes};
  design_of(model_).add_sublayer(probed.unit, model_, sublayer);
  if (std::optional<ResidualRule>& rule = probed.probes.rule; rule && model_.norm_after) {
    rule = ResidualRule{.output_norm = rule->input_norm, .scale = rule->scale * rule->boost};
  }
}

std::vector<ProbedUnit> UnitBuilder::layer(int64_t index) const {
  std::vector<ProbedUnit> units;
  const std::string prefix = layer_prefix(index);
  const int64_t before = index == 0 ? model_.width : model_.widths[index - 1];
  if (model_.widths[index] > before && model_.expand != Expand::Carry) {
    add_expansion(add(units, prefix + "expand", 2 * index).unit, model_.scaling, model_.expand,
                  prefix + "expand.weight", before, model_.widths[index]);
  }
  if (index != intervention_.skipped && model_.kind == Kind::PlainMlp) {
    auto& [unit, probes] = add(units, prefix + "linear", 2 * index + 1);
    probes.hidden = add_plain_layer(unit, model_, index);
  } else if (index != intervention_.skipped) {
    if (model_.has_attention()) add_sublayer(units, 2 * index);
    add_sublayer(units, 2 * index + 1);
  } else if (const auto skip = design_of(model_).depth.skip; skip != nullptr) {
    skip(add(units, prefix + "skipped", 2 * index).unit, model_, index);
  }
  return units;
}

// Under `zero` the head still finds the carried values.
void UnitBuilder::add_last_expansion(std::vector<ProbedUnit>& units) const {
  const bool projects = model_.expand == Expand::Project || model_.expand == Expand::ProjectAll;
  if (!projects || model_.width <= model_.widths.back()) return;
  add_expansion(add(units, "model.expand", 2 * model_.layers()).unit, model_.scaling, model_.expand,
                "model.expand.weight", model_.widths.back(), model_.width);
}

std::vector<ProbedUnit> UnitBuilder::ending() const {
  std::vector<ProbedUnit> units;
  if (model_.final_norm) {
    design_of(model_).finish(add(units, "model.norm", 2 * model_.layers()).unit, model_, final_norm_weight(model_));
  }
  add_last_expansion(units);
  return units;
}

std::vector<ProbedUnit> UnitBuilder::head() const {
  std::vector<ProbedUnit> units;
  (placement_.spread != Spread::None ? add_junction : add_head)(add(units, "head", 2 * model_.layers()).unit, model_);
  return units;
}

std::vector<ProbedUnit> UnitBuilder::start() const {
  std::vector<ProbedUnit> units = embedding();
  if (const auto begin = design_of(model_).depth.start; begin != nullptr) begin(units.back().unit, model_);
  return units;
}

std::vector<ProbedUnit> UnitBuilder::state(int64_t cut) const {
  std::vector<ProbedUnit> units;
  auto& [unit, probes] = add(units, "state", 2 * cut);
  const auto own = design_of(model_).depth.state;
  probes.state = own != nullptr ? own(unit, model_, {cut, intervention_})
                                : std::vector{unit.slice(kStream, {0, widest(model_)}, Access::Read).value};
  return units;
}

std::vector<ProbedUnit> UnitBuilder::read_out(int64_t cut) const {
  const auto own = design_of(model_).depth.read_out;
  if (own == nullptr) return ending();
  std::vector<ProbedUnit> units;
  auto& [unit, probes] = add(units, "model.norm", 2 * cut);
  own(unit, model_, final_norm_weight(model_), {cut, intervention_}, probes);
  add_last_expansion(units);
  return units;
}

std::vector<ProbedUnit> UnitBuilder::logits() const {
  std::vector<ProbedUnit> units;
  auto& [unit, probes] = add(units, "head", 2 * model_.layers());
  probes.logits = add_logits(unit, model_);
  return units;
}

std::map<std::string, std::string> swapped_names(const ModelSettings& model, std::span<const TensorShape> tensors,
                                                 const Intervention& intervention) {
  const auto rename = design_of(model).depth.swap_name;
  const std::string first_prefix = layer_prefix(intervention.first);
  const std::string second_prefix = layer_prefix(intervention.second);
  std::map<std::string, const TensorShape*> firsts;  // By the rest of their names.
  std::map<std::string, const TensorShape*> seconds;
  for (const TensorShape& tensor : tensors) {
    const std::string name = rename != nullptr ? rename(model, tensor.name) : tensor.name;
    if (name.starts_with(first_prefix)) firsts[name.substr(first_prefix.size())] = &tensor;
    if (name.starts_with(second_prefix)) seconds[name.substr(second_prefix.size())] = &tensor;
  }
  firsts.erase("expand.weight");
  std::map<std::string, std::string> names;
  for (const auto& [rest, first] : firsts) {
    const auto second = seconds.find(rest);
    if (second == seconds.end() || second->second->dims != first->dims) continue;
    names[first->name] = second->second->name;
    names[second->second->name] = first->name;
  }
  return names;
}

}  // namespace cinch::model
