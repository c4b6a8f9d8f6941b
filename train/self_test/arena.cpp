#include "train/self_test/arena.h"

#include <algorithm>

#include "core/bf16.h"
#include "core/transformed.h"

namespace cinch::train {
namespace {

using device::DType;
using model::Ref;

DType operand_type(const model::Unit& unit, const Ref& ref) {
  const bool is_ids =
      ref.space == Ref::Space::Tokens || ref.space == Ref::Space::Targets || ref.space == Ref::Space::Positions;
  return is_ids ? DType::I32 : unit.dtype_of(ref);
}

// All of the tensor that `ref` is a part of. What the unit does not declare reaches as far as it is named.
Box extent_of(const model::Unit& unit, const Ref& ref, const Box& so_far) {
  if (ref.space == Ref::Space::Buffer) return unit.buffers[ref.index].box;
  if (ref.space == Ref::Space::Weight || ref.space == Ref::Space::WeightGradient)
    return {{0, unit.weights[ref.index].rows()}, {0, unit.weights[ref.index].cols()}};
  return {{0, std::max(so_far.rows.end, ref.box.rows.end)}, {0, std::max(so_far.cols.end, ref.box.cols.end)}};
}

bool has_padded_rows(const model::Unit& unit, const Ref& ref) {
  return ref.space == Ref::Space::Slice || ref.space == Ref::Space::SliceGradient ||
         (ref.space == Ref::Space::Buffer && !unit.buffers[ref.index].dtype);
}

template <typename T>
std::vector<T> download_as(device::Stream& stream, const device::Tensor& from) {
  std::vector<T> values(from.size());
  if (!values.empty()) stream.download(values.data(), from);
  return values;
}

}  // namespace

ArenaLayout::ArenaLayout(const model::Unit& unit) {
  for (const auto* phases : {&unit.forward, &unit.backward, &unit.weight_gradient}) {
    for (const model::Phase& phase : *phases) {
      for (const Ref& ref : phase.operands) {
        Ref& whole = places[{ref.space, ref.index}].whole;
        whole = {ref.space, ref.index, extent_of(unit, ref, whole.box)};
      }
    }
  }
  for (auto& [key, place] : places) {
    const int64_t cols = place.whole.width();
    place.dtype = operand_type(unit, place.whole);
    place.stride =
        has_padded_rows(unit, place.whole) ? unit.placement.execution.traits().row_stride(cols, place.dtype) : cols;
    place.offset = bytes;
    bytes += round_up(place.whole.box.rows.size() * place.stride * device::size_of(place.dtype), device::kAlignment);
  }
}

Arena::Arena(device::Backend& backend, const ArenaLayout& layout)
    : stream_(backend.stream()), layout_(layout), memory_(backend.allocate(layout.bytes, "the self-test")) {}

device::Tensor Arena::tensor(const Ref& ref) const {
  const auto& [whole, dtype, stride, offset] = layout_.places.at({ref.space, ref.index});
  return device::Tensor{memory_.get() + offset, whole.box.rows.size(), whole.width(), stride, dtype}.view(ref.box);
}

std::vector<float> Arena::read(const Ref& ref) const {
  const device::Tensor from = tensor(ref);
  switch (from.dtype) {
    case DType::BF16:
      return transformed(download_as<Bf16>(stream_, from), [](Bf16 value) { return widen(value); });
    case DType::I32:
      return transformed(download_as<int32_t>(stream_, from), [](int32_t value) { return static_cast<float>(value); });
    case DType::F32:
      break;
  }
  return download_as<float>(stream_, from);
}

void Arena::write(const Ref& ref, const std::vector<float>& values) {
  const device::Tensor to = tensor(ref);
  ensure(std::ssize(values) == to.size(), "values fill their tensor");
  if (values.empty()) return;
  switch (to.dtype) {
    case DType::BF16:
      return stream_.upload(to, transformed(values, [](float value) { return narrow<Bf16>(value); }).data());
    case DType::I32:
      return stream_.upload(to, transformed(values, [](float value) { return static_cast<int32_t>(value); }).data());
    case DType::F32:
      return stream_.upload(to, values.data());
  }
}

void Arena::run(const model::Phase& phase, std::span<const int32_t> positions, float mean_scale) {
  const std::vector<device::Tensor> operands = transformed(phase.operands, [&](const Ref& ref) { return tensor(ref); });
  phase.compute()->run({.stream = stream_,
                        .loss_scale = 1,
                        .mean_scale = mean_scale,
                        .read_backs = &read_backs_,
                        .positions = positions},
                       operands);
}

}  // namespace cinch::train
