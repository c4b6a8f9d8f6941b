#include "model/layers/qk_norm.h"

#include "core/transformed.h"
#include "device/residual.h"
#include "model/layers/linear.h"
#include "model/layers/pointwise.h"
#include "model/layers/rotary.h"

namespace cinch::model {
namespace {

using device::Tensor;

Activation attention_vector(Unit& unit, const ModelSettings& model, const char* name, int64_t size, Role role) {
  return unit.weight(
      {{whole_of(model.scaling.vector(fmt::format("{}self_attn.{}", layer_prefix(unit.layer), name), size, role,
                                      model.branch_shape(BranchType::Attention, unit.layer)))}});
}

// A tensor of the op, and the operand that fills it.
struct Field {
  Tensor device::QkNorm::*member;
  Ref ref;
};

// With the gradients of the two weights, it is the backward pass.
Phase qk_norm_phase(const device::QkNorm& form, const std::vector<Field>& fields, const std::vector<Ref>& gradients) {
  std::vector<Ref> operands = transformed(fields, &Field::ref);
  operands.insert(operands.end(), gradients.begin(), gradients.end());
  const auto run = [form, members = transformed(fields, &Field::member)](const Pass& pass, std::span<const Tensor> t) {
    device::QkNorm op = form;
    for (size_t i = 0; i < members.size(); ++i) op.*members[i] = t[i];
    if (t.size() == members.size()) return pass.stream.residual({op});
    pass.stream.residual({device::QkNormBackward{op, t[members.size()], t.back()}});
  };
  return list_phase(gradients.empty() ? "qk_norm" : "qk_norm_backward", std::move(operands), run);
}

}  // namespace

void add_qkv_biases(Unit& unit, const ModelSettings& model, const device::Heads& heads, const Activation& qkv) {
  const int64_t size = model.head_sizes[unit.layer];
  Range cols;
  const auto add = [&](const char* name, Role role, int64_t all, Range own) {
    cols = {cols.end, cols.end + own.size() * size};
    add_bias(unit, attention_vector(unit, model, name, all * size, role).cols(own.scaled(size)), qkv.cols(cols));
  };
  add("q_proj.bias", Role::QueryBias, model.heads[unit.layer], heads.queries);
  add("k_proj.bias", Role::KeyBias, model.kv_heads[unit.layer], heads.keys());
  add("v_proj.bias", Role::ValueBias, model.kv_heads[unit.layer], heads.keys());
}

void add_qk_norm(Unit& unit, const ModelSettings& model, const device::Heads& heads, const Activation& qk,
                 const std::optional<Ref>& angles) {
  using Op = device::QkNorm;
  const int64_t size = model.head_sizes[unit.layer];
  const bool by_head = model.qk_norm == QkNorm::Head;
  const Op form{.size = size,
                .queries = heads.queries.size(),
                .q_count = size * (by_head ? 1 : model.heads[unit.layer]),
                .k_count = size * (by_head ? 1 : model.kv_heads[unit.layer]),
                .owns_first_key = heads.queries.begin % heads.group == 0,
                .eps = static_cast<float>(model.norm_eps)};
  const auto weight = [&](const char* name, int64_t count, Role role, Range own) {
    return attention_vector(unit, model, name, count, role).cols(by_head ? Range{0, size} : own.scaled(size));
  };
  const Activation q_weight = weight("q_norm.weight", form.q_count, Role::QueryNormWeight, heads.queries);
  const Activation k_weight = weight("k_norm.weight", form.k_count, Role::KeyNormWeight, heads.keys());
  std::vector<Field> common{{&Op::normed, unit.buffer(qk.value.width())},
                            {&Op::rstd, unit.statistics(qk.value.width() / size)},
                            {&Op::q_weight, q_weight.value},
                            {&Op::k_weight, k_weight.value}};
  if (angles) common.push_back({&Op::angles, *angles});
  if (const std::optional<Ref> positions = positions_of(unit)) common.push_back({&Op::positions, *positions});

  // One direction's phases, in the order of running.
  const auto phases = [&](const Ref& x, const std::vector<Ref>& gradients) {
    std::vector<Field> fields = common;
    fields.insert(fields.begin(), {&Op::x, x});
    if (by_head) return std::vector{qk_norm_phase(form, fields, gradients)};
    const Ref sums = unit.statistics(2);
    fields.push_back({&Op::sums, sums});
    std::vector<Phase> all{qk_norm_phase(form, fields, gradients)};
    if (unit.placement.tensor_size > 1) all.insert(all.begin(), communication(Collective::TensorAllReduce, sums));
    Op summing = form;
    summing.only_sums = true;
    std::swap(fields.front(), fields.back());
    all.insert(all.begin(), qk_norm_phase(summing, fields, gradients));
    return all;
  };
  for (Phase& one : phases(qk.value, {})) unit.forward.push_back(std::move(one));
  const std::vector<Phase> backward = phases(qk.gradient, {q_weight.gradient, k_weight.gradient});
  unit.backward.insert(unit.backward.begin(), backward.begin(), backward.end());
}

}  // namespace cinch::model
