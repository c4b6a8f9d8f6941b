#include "model/layers/context.h"

#include <algorithm>

namespace cinch::model {
namespace {

using device::Tensor;

// More groups of heads leave less of the exchange exposed, and less memory in it. Each must still fill the device.
int64_t count_head_groups(const Placement& placement, const device::Heads& heads) {
  const int64_t rows = heads.queries.size() * heads.sequence / (2 * placement.context_size);
  const int64_t keys = heads.keys().size();
  int64_t groups = std::min(keys, std::clamp<int64_t>(rows / placement.execution.traits().least_attention_rows, 2, 8));
  while (groups > 2 && keys % groups != 0) --groups;
  return groups;
}

// For each token of the whole micro-batch, its row in an all-gather of equal sections.
Table gathered_rows(const Placement& placement) {
  std::vector<std::array<Range, 2>> chunks(placement.context_size);
  for (int rank = 0; rank < placement.context_size; ++rank)
    chunks[rank] = context_chunks(placement.sequence, placement.context_size, rank);
  const auto row_of = [chunks, length = placement.sequence, section = placement.most_tokens()](int64_t token,
                                                                                               int64_t /*col*/) {
    const int64_t at = token % length;
    const auto holder =
        std::ranges::partition_point(chunks, [&](const auto& own) { return at >= own[0].end && at < own[1].begin; });
    const auto& [early, late] = *holder;
    const int64_t first = (holder - chunks.begin()) * section + token / length * (early.size() + late.size());
    return static_cast<double>(first + (at < early.end ? at - early.begin : early.size() + at - late.begin));
  };
  return {"rows of gathered tokens", placement.sequences() * placement.sequence, 1, row_of, device::DType::I32};
}

// Some key/value heads, with the query heads that use them.
class HeadGroup {
 public:
  HeadGroup(Unit& unit, const device::Heads& all, Range keys, const Activation& qkv, const Activation& attended,
            const Ref& slots)
      : unit_(unit), heads_(all), slots_(slots) {
    const Range users{all.users_of(keys.begin).begin, all.users_of(keys.end - 1).end};
    heads_.queries = users.shifted(all.queries.begin);
    q_ = qkv.cols(users.scaled(all.size));
    out_ = attended.cols(users.scaled(all.size));
    own_ = {qkv.cols(all.k_cols()).cols(keys.scaled(all.size)), qkv.cols(all.v_cols()).cols(keys.scaled(all.size))};
    for (Ref* buffer : {&gathered_, &gathered_again_, &scattered_})
      *buffer = unit.buffer(2 * keys.size() * all.size, unit.placement.context_size * unit.placement.most_tokens());
    for (Ref* buffer : {&whole_.value, &whole_.gradient, &whole_.saved})
      *buffer = unit.buffer(gathered_.width(), slots.box.rows.size());
  }

  void gather() {
    for (int half = 0; half < 2; ++half)
      unit_.forward.push_back(copy_phase(section(gathered_, half), own_.at(half).value));
    unit_.forward.push_back(communication(Collective::ContextAllGather, gathered_));
  }
  void gather_again() {
    unit_.prepend_backward(communication(Collective::ContextAllGather, gathered_again_));
    for (int half = 0; half < 2; ++half)
      unit_.prepend_backward(copy_phase(section(gathered_again_, half), own_.at(half).value));
  }
  void scatter_gradients() {
    unit_.prepend_backward(communication(Collective::ContextReduceScatter, scattered_));
    unit_.prepend_backward(phase("dispatch", &device::Stream::dispatch, scattered_, whole_.gradient, slots_));
  }
  void take_gradients() {
    for (int half = 0; half < 2; ++half)
      unit_.prepend_backward(copy_phase(own_.at(half).gradient, section(scattered_, half)));
  }

  void attend(const AttentionTap& tap) {
    const Placement& placement = unit_.placement;
    const auto [early, late] = context_chunks(placement.sequence, placement.context_size, placement.context_rank);
    unit_.forward.push_back(in_order(whole_.value, gathered_));
    Range rows;
    for (int64_t sequence = 0; sequence < placement.sequences(); ++sequence) {
      for (const Range chunk : {early, late}) {
        rows = {rows.end, rows.end + chunk.size()};
        add_chunk(rows, chunk, sequence, chunk == early, tap);
      }
    }
    unit_.prepend_backward(zero_phase(whole_.gradient));
    unit_.prepend_backward(in_order(whole_.saved, gathered_again_));
  }

 private:
  // This rank's keys, or its values.
  Ref section(const Ref& buffer, int half) const {
    const Placement& placement = unit_.placement;
    return buffer.rows(Range{0, placement.tokens}.shifted(placement.context_rank * placement.most_tokens()))
        .cols(shard(buffer.width(), 2, half));
  }

  Phase in_order(const Ref& to, const Ref& from) const {
    return phase(
        "combine", [](const Pass& pass, Tensor y, Tensor x, Tensor slots) { pass.stream.combine(y, x, slots, {}); }, to,
        from, slots_);
  }

  // Backward takes the late chunk first, so the early one's gradients are added to what that wrote.
  void add_chunk(Range rows, Range chunk, int64_t sequence, bool is_early, const AttentionTap& tap) {
    device::Heads heads = heads_;
    heads.sequence = chunk.size();
    heads.earlier = heads.window > 0 ? std::min(chunk.begin, heads.window - 1) : chunk.begin;
    const Activation keys =
        whole_.rows(Range{chunk.begin - heads.earlier, chunk.end}.shifted(sequence * heads_.sequence));
    const AttentionCore core{heads, q_.rows(rows), out_.rows(rows),
                             unit_.statistics(heads.queries.size(), rows.size())};
    // Of one size on all ranks, so that they take the same memory.
    const Ref dkeys = is_early
                          ? unit_.buffer(keys.value.width(), heads_.sequence / 2).rows({0, keys.value.box.rows.size()})
                          : keys.gradient;
    const Ref positions = unit_.per_token(Ref::Space::Positions).rows(rows);
    const auto op = [heads, rows, documents = unit_.placement.execution.documents](const Pass& pass,
                                                                                   std::span<const Tensor> t) {
      return device::Attention{.heads = heads,
                               .qkv = t[0],
                               .out = t[1],
                               .log_sums = t[2],
                               .positions = documents ? t[3] : Tensor{},
                               .documents = pass.documents(rows),
                               .keys = t[4]};
    };
    tap.add(core, [&] {
      unit_.forward.push_back(
          list_phase("attend", {core.qkv.value, core.out.value, core.log_sums, positions, keys.value},
                     [op](const Pass& pass, std::span<const Tensor> t) { pass.stream.attend(op(pass, t)); }));
      unit_.forward.back() = with_opaque(unit_.forward.back(), core.log_sums);
      if (is_early) unit_.prepend_backward(add_phase(keys.gradient, dkeys));
      unit_.prepend_backward(list_phase("attend_backward",
                                        {core.qkv.value, core.out.value, core.log_sums, positions, keys.saved, dkeys,
                                         core.qkv.gradient, core.out.gradient},
                                        [op](const Pass& pass, std::span<const Tensor> t) {
                                          device::Attention backward = op(pass, t);
                                          backward.dkeys = t[5];
                                          pass.stream.attend_backward(backward, t[6], t[7]);
                                        }));
    });
  }

  Unit& unit_;
  device::Heads heads_;
  Ref slots_;
  Activation q_, out_;
  std::array<Activation, 2> own_;              // Keys and values.
  Ref gathered_, gathered_again_, scattered_;  // A section for each rank.
  Activation whole_;                           // In the order of the tokens.
};

}  // namespace

std::array<Range, 2> context_chunks(int64_t sequence, int ranks, int rank) {
  const Range own = shard(sequence, ranks, rank);
  // Rounding their running sum gives each rank's early chunk half of its tokens, to within one.
  const Range early{own.begin / 2, own.end / 2};
  return {early, Range{sequence - (own.end - early.end), sequence - (own.begin - early.begin)}};
}

void add_context_attention(Unit& unit, const device::Heads& heads, const Activation& qkv, const Activation& attended,
                           const AttentionTap& tap) {
  const int64_t count = count_head_groups(unit.placement, heads);
  const Ref slots = unit.table(gathered_rows(unit.placement));
  std::vector<HeadGroup> groups;
  groups.reserve(count);
  for (int64_t index = 0; index < count; ++index)
    groups.emplace_back(unit, heads, shard(heads.keys().size(), count, index), qkv, attended, slots);

  groups.front().gather();
  groups.front().take_gradients();
  for (int64_t index = 0; index < count; ++index) {
    groups[index].scatter_gradients();
    if (index + 1 < count) {
      groups[index + 1].gather();
      groups[index + 1].take_gradients();
    }
    groups[index].attend(tap);
    if (index > 0) groups[index - 1].gather_again();
  }
  groups.back().gather_again();
}

}  // namespace cinch::model
