#include "model/steps.h"

#include "model/layers/expand.h"
#include "model/layers/experts.h"
#include "model/layers/plain.h"
#include "model/layers/vocabulary.h"
#include "model/residual/design.h"

namespace cinch::model {
namespace {

Parameter final_gain(const ModelSettings& model) {
  return model.scaling.vector("model.norm.weight", model.widths.back(), Role::FinalNormWeight);
}

}  // namespace

Step& Steps::add(std::vector<Step>& steps, std::string name, int64_t position) const {
  return steps.emplace_back(
      Step{.unit = {.name = std::move(name), .position = static_cast<int>(position), .placement = placement_}});
}

std::vector<Step> Steps::embedding() const {
  std::vector<Step> steps;
  (placement_.spread == Spread::Both ? add_hub : add_embedding)(add(steps, "embedding", -1).unit, model_);
  return steps;
}

void Steps::add_half(std::vector<Step>& steps, int64_t index) const {
  const int64_t layer = index / 2;
  const bool is_mlp = index % 2 == 1;
  const std::string prefix = layer_prefix(layer);
  const int64_t width = model_.widths[layer];
  const Recompute recompute = placement_.execution.recompute;
  Step& step = add(steps, prefix + (is_mlp ? "mlp" : "self_attn"), index);
  const auto branch = [&](const Activation& in, const Activation& out, const AttentionTap& tap) {
    step.shown.branch = out.value;
    if (!is_mlp) return add_attention(step.unit, model_, layer, in, out, tap);
    step.shown.hidden = (model_.experts > 0 ? add_experts : add_mlp)(step.unit, model_, layer, in, out);
  };
  const Sublayer sublayer{
      .index = index,
      .width = width,
      .prefix = step.unit.name + ".",
      .gain = model_.scaling.vector(prefix + (is_mlp ? "post_attention_layernorm.weight" : "input_layernorm.weight"),
                                    width, Role::NormWeight,
                                    model_.branch_shape(is_mlp ? BranchType::Mlp : BranchType::Attention, layer)),
      .recompute = is_mlp ? recompute != Recompute::None : recompute == Recompute::Full,
      .branch = branch,
      .surgery = surgery_,
      .shown = &step.shown};
  design_of(model_).add_sublayer(step.unit, model_, sublayer);
}

std::vector<Step> Steps::layer(int64_t index) const {
  std::vector<Step> steps;
  const std::string prefix = layer_prefix(index);
  const int64_t before = index == 0 ? model_.width : model_.widths[index - 1];
  if (model_.widths[index] > before && model_.expand != Expand::Carry) {
    add_expansion(add(steps, prefix + "expand", 2 * index).unit, model_.scaling, model_.expand,
                  prefix + "expand.weight", before, model_.widths[index]);
  }
  if (index != surgery_.skipped && model_.kind == Kind::PlainMlp) {
    auto& [unit, shown] = add(steps, prefix + "linear", 2 * index + 1);
    shown.hidden = add_plain_layer(unit, model_, index);
  } else if (index != surgery_.skipped) {
    if (model_.has_attention()) add_half(steps, 2 * index);
    add_half(steps, 2 * index + 1);
  } else if (const auto skip = design_of(model_).depth.skip; skip != nullptr) {
    skip(add(steps, prefix + "skipped", 2 * index).unit, model_, index);
  }
  return steps;
}

// Under `zero` the head still finds the carried values.
void Steps::add_last_expansion(std::vector<Step>& steps) const {
  const bool projects = model_.expand == Expand::Project || model_.expand == Expand::ProjectAll;
  if (!projects || model_.width <= model_.widths.back()) return;
  add_expansion(add(steps, "model.expand", 2 * model_.layers()).unit, model_.scaling, model_.expand,
                "model.expand.weight", model_.widths.back(), model_.width);
}

std::vector<Step> Steps::ending() const {
  std::vector<Step> steps;
  if (model_.final_norm) {
    design_of(model_).finish(add(steps, "model.norm", 2 * model_.layers()).unit, model_, final_gain(model_));
  }
  add_last_expansion(steps);
  return steps;
}

std::vector<Step> Steps::head() const {
  std::vector<Step> steps;
  (placement_.spread != Spread::None ? add_hub : add_head)(add(steps, "head", 2 * model_.layers()).unit, model_);
  return steps;
}

std::vector<Step> Steps::start() const {
  std::vector<Step> steps = embedding();
  if (const auto begin = design_of(model_).depth.start; begin != nullptr) begin(steps.back().unit, model_);
  return steps;
}

std::vector<Step> Steps::state(int64_t cut) const {
  std::vector<Step> steps;
  auto& [unit, shown] = add(steps, "state", 2 * cut);
  const auto own = design_of(model_).depth.state;
  shown.state = own != nullptr ? own(unit, model_, {cut, surgery_})
                               : std::vector{unit.slice(kStream, {0, widest(model_)}, Access::Read).value};
  return steps;
}

std::vector<Step> Steps::read_out(int64_t cut) const {
  const auto own = design_of(model_).depth.read_out;
  if (own == nullptr) return ending();
  std::vector<Step> steps;
  auto& [unit, shown] = add(steps, "model.norm", 2 * cut);
  own(unit, model_, final_gain(model_), {cut, surgery_}, shown);
  add_last_expansion(steps);
  return steps;
}

std::vector<Step> Steps::logits() const {
  std::vector<Step> steps;
  auto& [unit, shown] = add(steps, "head", 2 * model_.layers());
  shown.logits = add_logits(unit, model_);
  return steps;
}

std::map<std::string, std::string> swapped_names(const ModelSettings& model, std::span<const TensorShape> tensors,
                                                 const Surgery& surgery) {
  const auto rename = design_of(model).depth.swap_name;
  const std::string first_prefix = layer_prefix(surgery.first);
  const std::string second_prefix = layer_prefix(surgery.second);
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
