#include "model/unit.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

namespace cinch::model {

using device::Tensor;
using Space = Ref::Space;

void Pass::read_back(const Tensor& tensor) const {
  if (read_backs == nullptr) return stream.finish();
  std::vector<float>& values = (*read_backs)[tensor.data];
  values.resize(tensor.size());
  stream.download(values.data(), tensor);
}

Phase communication(Collective collective, const Ref& operand) {
  constexpr std::array kNames{"all_reduce",     "all_gather", "reduce_scatter", "all_reduce", "all_gather",
                              "reduce_scatter", "all_reduce", "all_gather",     "all_to_all"};
  return {kNames.at(static_cast<size_t>(collective)), {operand}, Communication<Collective>{collective}};
}

Phase with_opaque(Phase phase, const Ref& operand) {
  const auto is_it = [&](const Ref& ref) { return ref.space == operand.space && ref.index == operand.index; };
  std::get<Compute>(phase.work).opaque_operand = std::ranges::find_if(phase.operands, is_it) - phase.operands.begin();
  return phase;
}

Phase zero_phase(const Ref& x) { return phase("zero", &device::Stream::zero, x); }

Phase copy_phase(const Ref& to, const Ref& from, float scale) {
  return phase(
      "copy", [scale](const Pass& pass, Tensor out, Tensor in) { pass.stream.copy(out, in, scale); }, to, from);
}

Phase add_phase(const Ref& to, const Ref& from, float scale) {
  return phase(
      "add", [scale](const Pass& pass, Tensor out, Tensor in) { pass.stream.add(out, in, scale); }, to, from);
}

int64_t Weight::rows() const {
  int64_t total = 0;
  for (const WeightPart& part : parts) total += rows_of(part);
  return total;
}

Ref Unit::buffer(int64_t cols, int64_t rows) {
  buffers.push_back({Box{{0, rows > 0 ? rows : placement.tokens}, {0, cols}}});
  return {Space::Buffer, static_cast<int>(buffers.size()) - 1, buffers.back().box};
}

Ref Unit::stream_buffer(int64_t cols, int64_t rows) {
  if (rows == 0) rows = placement.stream_rows().size();
  return placement.execution.stream_dtype == placement.execution.dtype ? buffer(cols, rows) : statistics(cols, rows);
}

Ref Unit::statistics(int64_t cols, int64_t rows) {
  const Ref ref = buffer(cols, rows);
  buffers.back().dtype = device::DType::F32;
  return ref;
}

Ref Unit::indices(int64_t cols) {
  const Ref ref = buffer(cols);
  buffers.back().dtype = device::DType::I32;
  return ref;
}

Activation Unit::weight(Weight weight) {
  const Ref value{Space::Weight, static_cast<int>(weights.size()), {{0, weight.rows()}, {0, weight.cols()}}};
  for (WeightPart& part : weight.parts) part.parameter.layer = layer;
  weights.push_back(std::move(weight));
  return {value, {Space::WeightGradient, value.index, value.box}, value};
}

Activation Unit::stream_weight(const Parameter& parameter) {
  return weight({.parts = {{parameter, parameter.shape.whole()}},
                 .replicated = true,
                 .is_wide = placement.execution.stream_dtype != placement.execution.dtype});
}

Ref Unit::table(Table table) {
  const Ref ref{Space::Table, static_cast<int>(tables.size()), {{0, table.rows}, {0, table.cols}}};
  tables.push_back(std::move(table));
  return ref;
}

Activation Unit::slice(int slice, Range cols, Access access) {
  const Activation all = whole_slice(slice, cols, access, placement.execution.stream_dtype);
  slices.back().rows = placement.stream_rows();
  return all.rows({0, slices.back().rows.size()});
}

Activation Unit::whole_slice(int slice, Range cols, Access access, device::DType dtype) {
  slices.push_back({slice, cols, {0, placement.tokens}, access, {}, dtype});
  const Ref value{Space::Slice, slice, {{0, placement.tokens}, cols}};
  return {value, {Space::SliceGradient, slice, value.box}, value};
}

Ref Unit::per_token(Space space) const { return {space, 0, {{0, placement.tokens}, {0, 1}}}; }

device::DType Unit::dtype_of(const Ref& ref) const {
  if (ref.space == Space::Weight && !weights[ref.index].is_wide) return placement.execution.dtype;
  if (ref.space == Space::Buffer) return buffers[ref.index].dtype.value_or(placement.execution.dtype);
  if (ref.space == Space::Table) return tables[ref.index].dtype;
  if (ref.space != Space::Slice && ref.space != Space::SliceGradient) return device::DType::F32;
  return std::ranges::find(slices, ref.index, &SliceAccess::slice)->dtype;
}

Ref Unit::as_activation(const Ref& value) {
  if (dtype_of(value) == placement.execution.dtype) return value;
  const Ref copy = buffer(value.width(), value.box.rows.size());
  forward.push_back(copy_phase(copy, value));
  return copy;
}

Activation Unit::as_stream(const Activation& weight) {
  if (dtype_of(weight.value) == placement.execution.stream_dtype) return weight;
  const Ref copy = stream_buffer(weight.value.width(), weight.value.box.rows.size());
  forward.push_back(copy_phase(copy, weight.value));
  return {copy, weight.gradient, copy};
}

void Unit::sum_forward(const Ref& partial) {
  if (placement.tensor_size > 1) forward.push_back(communication(Collective::TensorAllReduce, partial));
}

void Unit::reduce_forward(const Ref& partial) {
  if (!placement.splits_stream) return sum_forward(partial);
  forward.push_back(communication(Collective::TensorReduceScatter, partial));
}

void Unit::reduce_backward(const Ref& partial) {
  const Collective sum = placement.splits_stream ? Collective::TensorReduceScatter : Collective::TensorAllReduce;
  if (placement.tensor_size > 1) prepend_backward(communication(sum, partial));
}

void Unit::gather_forward(const Ref& all) {
  if (placement.splits_stream) forward.push_back(communication(Collective::TensorAllGather, all));
}

void Unit::gather_backward(const Ref& all) {
  if (placement.splits_stream) prepend_backward(communication(Collective::TensorAllGather, all));
}

void Unit::recompute(std::vector<Phase> phases, const Ref& kept) {
  std::set<int> needed;
  const auto for_each_buffer = [](std::vector<Phase>& list, const auto& visit) {
    for (Phase& phase : list) {
      for (Ref& ref : phase.operands) {
        if (ref.space == Space::Buffer) visit(ref.index);
      }
    }
  };
  for (auto* list : {&backward, &weight_gradient}) for_each_buffer(*list, [&](int index) { needed.insert(index); });
  std::erase_if(phases, [](const Phase& phase) {
    return phase.operands[0].space == Space::RouterSums || phase.operands[0].space == Space::Slice;
  });
  while (!phases.empty() && !needed.contains(phases.back().operands[0].index)) phases.pop_back();

  std::map<int, int> twins;
  for_each_buffer(phases, [&](int index) {
    if (index != kept.index && twins.try_emplace(index, buffers.size()).second) {
      buffers.push_back(buffers[index]);
    }
  });
  backward.insert(backward.begin(), phases.begin(), phases.end());
  for (auto* list : {&backward, &weight_gradient}) {
    for_each_buffer(*list, [&](int& index) { index = twins.contains(index) ? twins[index] : index; });
  }
}

}  // namespace cinch::model
