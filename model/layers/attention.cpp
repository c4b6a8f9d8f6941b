#include "model/layers/attention.h"

#include <algorithm>
#include <cmath>

#include "model/layers/linear.h"

namespace cinch::model {
namespace {

using device::Tensor;

Table rope_angles(int64_t sequence, int64_t head_size, double theta) {
  const int64_t half = head_size / 2;
  return {fmt::format("rotary angles of {}", head_size), sequence, head_size, [=](int64_t position, int64_t col) {
            const double angle = static_cast<double>(position) *
                                 std::pow(theta, -static_cast<double>(col % half) / static_cast<double>(half));
            return static_cast<float>(col < half ? std::cos(angle) : std::sin(angle));
          }};
}

// A phase whose op takes the tokens' positions last. They are empty unless there are documents or a cache.
template <typename Op, typename... Refs>
Phase with_positions(const Unit& unit, const char* name, Op op, const Refs&... refs) {
  const Execution& execution = unit.placement.execution;
  if (execution.documents || execution.cached_tokens > 0)
    return phase(name, op, refs..., unit.per_token(Ref::Space::Positions));
  return phase(
      name, [op](const Pass& pass, auto... tensors) { op(pass, tensors..., Tensor{}); }, refs...);
}

// Forward moves heads from `in` to `out`, applying RoPE to the first `rotated`; backward moves their gradients back.
void add_rope(Unit& unit, const Activation& in, const Activation& out, const Ref& angles, int64_t heads,
              int64_t rotated) {
  const auto rotation = [&](const Ref& to, const Ref& from, bool inverse) {
    return with_positions(
        unit, "rope",
        [=](const Pass& pass, Tensor y, Tensor x, Tensor table, Tensor positions) {
          pass.stream.rope({y, x, table, heads, rotated, inverse, positions});
        },
        to, from, angles);
  };
  unit.forward.push_back(rotation(out.value, in.value, false));
  unit.prepend_backward(rotation(in.gradient, out.gradient, true));
}

void add_sdpa(Unit& unit, const device::Heads& heads, const Activation& qkv, const Activation& attended,
              const Ref& log_sums) {
  unit.forward.push_back(with_positions(
      unit, "attend",
      [heads](const Pass& pass, Tensor x, Tensor y, Tensor sums, Tensor positions) {
        pass.stream.attend({heads, x, y, sums, positions, pass.documents});
      },
      qkv.value, attended.value, log_sums));
  unit.forward.back() = with_opaque(unit.forward.back(), log_sums);
  unit.prepend_backward(with_positions(
      unit, "attend_backward",
      [heads](const Pass& pass, Tensor x, Tensor y, Tensor sums, Tensor dx, Tensor dy, Tensor positions) {
        pass.stream.attend_backward({heads, x, y, sums, positions, pass.documents}, dx, dy);
      },
      qkv.value, attended.value, log_sums, qkv.gradient, attended.gradient));
}

// The pass appends its keys and values to the layer's cache, and attends to all that is there.
void add_cached_sdpa(Unit& unit, const device::Heads& heads, const Activation& qkv, const Activation& attended,
                     const Ref& log_sums) {
  const Execution& execution = unit.placement.execution;
  const Ref fresh = qkv.value.cols({heads.k_cols().begin, heads.v_cols().end});
  const Ref cache = unit.table(
      {unit.name + " cache", execution.cache_rows(), fresh.width(), {}, execution.dtype, Table::Kind::KvCache});
  unit.forward.push_back(phase(
      "attend_cached",
      [heads](const Pass& pass, Tensor x, Tensor y, Tensor sums, Tensor latest, Tensor all, Tensor positions,
              Tensor rows) {
        pass.stream.dispatch(all, latest, rows);
        pass.stream.attend({heads, x, y, sums, positions, 0, all, rows});
      },
      qkv.value, attended.value, log_sums, fresh, cache, unit.per_token(Ref::Space::Positions),
      unit.per_token(Ref::Space::CacheRows)));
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

}  // namespace

void add_attention(Unit& unit, const ModelSettings& model, int64_t layer, const Activation& in, const Activation& out,
                   const AttentionTap& tap) {
  const int64_t width = model.widths[layer];
  const int64_t size = model.head_sizes[layer];
  const int64_t channels = model.channels(BranchType::Attention, layer);
  const int64_t kv_channels = model.kv_heads[layer] * size;
  const device::Heads heads{.sequence = unit.placement.sequence,
                            .size = round_up(size, unit.placement.execution.head_multiple()),
                            .queries = tap.queries.value_or(unit.placement.part_of(model.heads[layer])),
                            .group = model.heads[layer] / model.kv_heads[layer],
                            .scale = static_cast<float>(model.scaling.score_scale(size))};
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
  const int64_t rotated = queries + heads.keys().size();
  const int64_t all = rotated + heads.keys().size();
  const Activation projected = new_activation(unit, all * size);
  const Activation qkv = padded ? new_activation(unit, all * heads.size) : projected;
  const Activation attended = new_activation(unit, queries * heads.size);
  const Activation merged = padded ? new_activation(unit, o_weight.value.width()) : attended;
  const Ref log_sums = unit.statistics(queries);
  const int64_t cached = unit.placement.execution.cached_tokens;
  const Ref angles = unit.table(rope_angles(std::max(heads.sequence, cached), size, model.rope_theta));

  add_linear(unit, {qkv_weight, in, projected}, live_inputs(model, layer));
  if (tap.projected)
    tap.projected(projected.cols(Range{queries, rotated}.scaled(size)),
                  projected.cols(Range{rotated, all}.scaled(size)));
  if (padded) {
    add_rope(unit, projected, qkv, angles, all, rotated);
  } else {
    add_rope(unit, qkv.cols({0, rotated * size}), qkv.cols({0, rotated * size}), angles, rotated, rotated);
  }
  const auto add_core = [&] { (cached > 0 ? add_cached_sdpa : add_sdpa)(unit, heads, qkv, attended, log_sums); };
  tap.around ? tap.around({heads, qkv, attended, log_sums}, add_core) : add_core();
  unit.flops += 2 * heads.sequence * queries * size;
  if (padded) add_rope(unit, attended, merged.cols({0, queries * size}), angles, queries, 0);
  const Range padding{queries * size, merged.value.width()};
  if (!padding.empty()) unit.forward.push_back(zero_phase(merged.value.cols(padding)));
  add_linear(unit, {o_weight, merged, out});
}

}  // namespace cinch::model
