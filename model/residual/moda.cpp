// MoDA: Pre-LN whose attention also reads, for each token, a list of the keys and values of earlier sublayers.
// The list is one slice, of [keys, values] for each sublayer, and a tensor-parallel rank holds only its own heads of
// it.
#include <algorithm>

#include "device/residual.h"
#include "model/layers/linear.h"
#include "model/residual/parts.h"

namespace cinch::model {
namespace {

using device::Tensor;

constexpr int kList = kFirstOwnSlice;

// A tensor-parallel rank finds in the list only the key heads that it put there, so it must use the same ones in every
// layer. Where the layers differ in query heads, even parts of those would not: it takes whole key heads, or a part of
// one's users.
Range own_queries(const Placement& placement, const ModelSettings& model, int64_t layer) {
  const int64_t heads = model.heads[layer];
  if (std::ranges::count(model.heads, heads) == model.layers()) return placement.part_of(heads);
  const int64_t keys = model.kv_heads[layer];
  const int64_t group = heads / keys;
  if (placement.tensor_size <= keys) return placement.part_of(keys).scaled(group);
  const int64_t key = ((placement.tensor_rank + 1) * keys - 1) / placement.tensor_size;
  const Range holders{key * placement.tensor_size / keys, (key + 1) * placement.tensor_size / keys};
  return shard(group, holders.size(), placement.tensor_rank - holders.begin).shifted(key * group);
}

class List {
 public:
  List(Unit& unit, const ModelSettings& model, const Sublayer& sublayer)
      : unit_(unit),
        model_(model),
        sublayer_(sublayer),
        heads_{.size = model.head_sizes[sublayer.layer()],
               .queries = own_queries(unit.placement, model, sublayer.layer()),
               .group = model.heads[sublayer.layer()] / model.kv_heads.front()},
        all_(model.kv_heads.front() * heads_.size) {}

  Range queries() const { return heads_.queries; }

  void append(const Activation& keys, const Activation& values) {
    const auto [listed_keys, listed_values] = new_pair();
    add_copy(unit_, listed_keys, keys);
    add_copy(unit_, listed_values, values);
  }

  void append_projection(const Activation& in) {
    Parameter matrix =
        model_.scaling.matrix(sublayer_.prefix + "depth_kv.weight", 2 * all_, sublayer_.width, Role::DepthKeysValues,
                              model_.branch_shape(BranchType::Attention, sublayer_.layer()));
    matrix.hidden_matrices = 2;
    const Activation weight =
        unit_.weight(held().size() == all_ ? Weight{{whole_of(matrix)}}
                                           : Weight{{rows_of(matrix, held()), rows_of(matrix, held().shifted(all_))}});
    const Ref gradient = unit_.buffer(2 * held().size());
    const Linear both{weight, in, {.gradient = gradient}};
    unit_.prepend_backward(both.input_gradient(true));
    unit_.weight_gradient.push_back(both.weight_gradient());
    unit_.flops += 2 * weight.value.box.size();
    Range half{0, held().size()};
    for (const Activation& listed : new_pair()) {
      unit_.forward.push_back(Linear{weight.rows(half), in, listed}.forward());
      unit_.prepend_backward(copy_phase(gradient.cols(half), listed.gradient));
      half = half.shifted(half.size());
    }
  }

  void attend(const AttentionCore& core, const std::function<void()>& add_sequence) {
    const Activation list = pairs({0, sublayer_.index}, Access::Read).rows(core.out.value.box.rows);
    const auto op = [heads = core.heads, size = heads_.size,
                     kv_heads = model_.kv_heads.front()](std::span<const Tensor> t) {
      return device::AttendList{{heads, t[1], t[0], t[2]}, t[3], size, kv_heads};
    };
    unit_.prepend_backward(list_phase("attend_list_backward",
                                      {core.out.value, core.qkv.value, core.log_sums, list.value, core.qkv.gradient,
                                       core.out.gradient, list.gradient},
                                      [op](const Pass& pass, std::span<const Tensor> t) {
                                        pass.stream.residual({device::AttendListBackward{op(t), t[4], t[5], t[6]}});
                                      }));
    add_sequence();
    unit_.forward.push_back(
        list_phase("attend_list", {core.out.value, core.qkv.value, core.log_sums, list.value},
                   [op](const Pass& pass, std::span<const Tensor> t) { pass.stream.residual({op(t)}); }));
    unit_.forward.back() = with_opaque(unit_.forward.back(), core.log_sums);
    if (core.out.value.box.rows.begin == 0)
      unit_.flops += 4 * sublayer_.index * core.heads.queries.size() * heads_.size;
  }

 private:
  Range held() const { return heads_.keys().scaled(heads_.size); }

  Activation pairs(Range which, Access access) {
    const Activation found = unit_.whole_slice(kList, which.scaled(2 * all_), access, unit_.placement.execution.dtype);
    // A head that several ranks hold is owned by the one with its first query head.
    const Range owned{ceil_div(heads_.queries.begin, heads_.group), heads_.keys().end};
    unit_.slices.back().split = {all_, owned.scaled(heads_.size)};
    return found;
  }

  std::array<Activation, 2> new_pair() {
    const Activation pair = pairs({sublayer_.index, sublayer_.index + 1}, Access::Create);
    return {pair.cols(held()), pair.cols(held().shifted(all_))};
  }

  Unit& unit_;
  const ModelSettings& model_;
  const Sublayer& sublayer_;
  device::Heads heads_;
  int64_t all_;  // The columns of all key heads.
};

void add_moda(Unit& unit, const ModelSettings& model, const Sublayer& sublayer) {
  List list(unit, model, sublayer);
  const bool appends = sublayer.layer() + 1 < model.layers();
  AttentionTap tap{.queries = list.queries()};
  if (appends) tap.projected = [&](const Activation& keys, const Activation& values) { list.append(keys, values); };
  if (sublayer.layer() > 0) tap.around = [&](const auto& core, const auto& add_plain) { list.attend(core, add_plain); };
  Sublayer tapped = sublayer;
  tapped.branch = [&](const Activation& in, const Activation& out, const AttentionTap& /*none*/) {
    if (appends && sublayer.index % 2 == 1) list.append_projection(in);
    sublayer.branch(in, out, tap);
  };
  kPreLn.add_sublayer(unit, model, tapped);
}

}  // namespace

const Design kModa{"moda", add_moda, finish_stream};

}  // namespace cinch::model
