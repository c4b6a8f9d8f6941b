#include "model/layers/attention.h"

#include <algorithm>

#include "model/layers/cache.h"
#include "model/layers/context.h"
#include "model/layers/linear.h"
#include "model/layers/pointwise.h"
#include "model/layers/qk_norm.h"
#include "model/layers/rotary.h"

namespace cinch::model {
namespace {

using device::Tensor;

void add_sdpa(Unit& unit, const device::Heads& heads, const Activation& qkv, const Activation& attended,
              const Ref& log_sums) {
  unit.forward.push_back(with_positions(
      unit, "attend",
      [heads](const Pass& pass, Tensor x, Tensor y, Tensor sums, Tensor positions) {
        pass.stream.attend({heads, x, y, sums, positions, pass.documents({0, x.rows})});
      },
      qkv.value, attended.value, log_sums));
  unit.forward.back() = with_opaque(unit.forward.back(), log_sums);
  unit.prepend_backward(with_positions(
      unit, "attend_backward",
      [heads](const Pass& pass, Tensor x, Tensor y, Tensor sums, Tensor dx, Tensor dy, Tensor positions) {
        pass.stream.attend_backward({heads, x, y, sums, positions, pass.documents({0, x.rows})}, dx, dy);
      },
      qkv.value, attended.value, log_sums, qkv.gradient, attended.gradient));
}

Activation new_activation(Unit& unit, int64_t cols) {
  const Ref value = unit.buffer(cols);
  return {value, unit.buffer(cols), value};
}

// Nothing has written beyond the embedding when the first layer reads the stream, unless a projection did.
int64_t live_inputs(const ModelSettings& model, int64_t layer) {
  const bool projected = model.expand == Expand::Project || model.expand == Expand::ProjectAll;
  return layer == 0 && !projected ? std::min(model.width, model.widths[0]) : model.widths[layer];
}

// Takes the `projected` heads through biases, the q/k norm, RoPE and padding, to `qkv`.
void add_head_ops(Unit& unit, const ModelSettings& model, const device::Heads& heads, const Activation& projected,
                  const Activation& qkv, const Ref& angles, const AttentionTap& tap) {
  const int64_t size = model.head_sizes[unit.layer];
  const Range keys = Range{0, heads.keys().size()}.shifted(heads.queries.size());
  const Activation qk = projected.cols({0, keys.end * size});
  const bool normed = model.qk_norm != QkNorm::None;
  const bool rotates = model.ropes[unit.layer].kind != Rope::Kind::None;
  const bool fused = normed && rotates && !tap.projected;
  const int64_t rotated = rotates && !fused ? keys.end : 0;
  if (model.attention_bias != AttentionBias::None) add_qkv_biases(unit, model, heads, projected);
  if (normed) add_qk_norm(unit, model, heads, qk, fused ? std::optional(angles) : std::nullopt);
  if (tap.projected)
    tap.projected(projected.cols(keys.scaled(size)), projected.cols(keys.shifted(keys.size()).scaled(size)));
  if (heads.size != size) {
    add_rope(unit, projected, qkv, angles, keys.end + keys.size(), rotated);
  } else if (rotated > 0) {
    add_rope(unit, qk, qk, angles, rotated, rotated);
  }
}

}  // namespace

void add_attention(Unit& unit, const ModelSettings& model, int64_t layer, const Activation& in, const Activation& out,
                   const AttentionTap& tap) {
  const int64_t width = model.widths[layer];
  const int64_t size = model.head_sizes[layer];
  const int64_t channels = model.channels(BranchType::Attention, layer);
  const int64_t kv_channels = model.kv_heads[layer] * size;
  const int64_t cached = unit.placement.execution.cached_tokens;
  const int64_t positions = std::max(unit.placement.sequence, cached);
  const device::Heads heads{.sequence = unit.placement.sequence,
                            .size = round_up(size, unit.placement.execution.head_multiple()),
                            .queries = tap.queries.value_or(unit.placement.part_of(model.heads[layer])),
                            .group = model.heads[layer] / model.kv_heads[layer],
                            .scale = static_cast<float>(model.scaling.score_scale(size)),
                            .window = model.windows[layer] < positions ? model.windows[layer] : 0};
  const auto matrix = [&](const char* name, int64_t rows, int64_t cols, Role role) {
    return model.scaling.matrix(fmt::format("{}self_attn.{}_proj.weight", layer_prefix(layer), name), rows, cols, role,
                                model.branch_shape(BranchType::Attention, layer));
  };
  const Activation qkv_weight =
      unit.weight({{rows_of(matrix("q", channels, width, Role::Query), heads.queries.scaled(size)),
                    rows_of(matrix("k", kv_channels, width, Role::Key), heads.keys().scaled(size)),
                    rows_of(matrix("v", kv_channels, width, Role::Value), heads.keys().scaled(size))}});
  const Activation o_weight =
      unit.weight({.parts = {cols_of(matrix("o", width, channels, Role::AttentionOutput), heads.queries.scaled(size))},
                   .col_multiple = unit.placement.execution.extent_multiple()});

  // Zeros in the padding change no score and no output.
  const bool padded = heads.size != size;
  const int64_t queries = heads.queries.size();
  const int64_t all = queries + 2 * heads.keys().size();
  const Activation projected = new_activation(unit, all * size);
  const Activation qkv = padded ? new_activation(unit, all * heads.size) : projected;
  const Activation attended = new_activation(unit, queries * heads.size);
  const Activation merged = padded ? new_activation(unit, o_weight.value.width()) : attended;
  const Ref angles = unit.table(rope_angles(model.ropes[layer], positions, size));

  add_linear(unit, {qkv_weight, in, projected}, live_inputs(model, layer));
  add_head_ops(unit, model, heads, projected, qkv, angles, tap);
  if (unit.placement.context_size > 1) {
    add_context_attention(unit, heads, qkv, attended, tap);
  } else {
    const Ref log_sums = unit.statistics(queries);
    tap.add({heads, qkv, attended, log_sums},
            [&] { (cached > 0 ? add_cached_sdpa : add_sdpa)(unit, heads, qkv, attended, log_sums); });
  }
  unit.flops += 2 * heads.span() * queries * size;
  if (padded) add_rope(unit, attended, merged.cols({0, queries * size}), angles, queries, 0);
  const Range padding{queries * size, merged.value.width()};
  if (!padding.empty()) unit.forward.push_back(zero_phase(merged.value.cols(padding)));
  add_linear(unit, {o_weight, merged, out});
  if (model.attention_bias == AttentionBias::Qkvo) {
    add_output_bias(unit,
                    model.scaling.vector(layer_prefix(layer) + "self_attn.o_proj.bias", width,
                                         Role::AttentionOutputBias, model.branch_shape(BranchType::Attention, layer)),
                    out);
  }
}

}  // namespace cinch::model
