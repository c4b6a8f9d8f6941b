#include "tools/analyze/depth/runner.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace cinch::tools::depth {
namespace {

using device::DType;
using device::Tensor;
using Space = model::Ref::Space;

// An odd number of cache lines suits a CPU's caches, and is aligned enough for a GPU.
int64_t stride_for(int64_t cols) {
  constexpr int64_t kLine = 16;
  return (ceil_div(cols, kLine) | 1) * kLine;
}

}  // namespace

Runner::Runner(const Subject& subject, int64_t length, std::function<void(double)> count)
    : subject_(subject),
      stream_(subject.backend.stream()),
      placement_{.execution = subject.execution, .tokens = length, .sequence = length},
      count_(std::move(count)),
      tokens_(hold(subject_.backend, length, 1, 1, DType::I32, "tokens")),
      targets_(hold(subject_.backend, length, 1, 1, DType::I32, "targets")),
      positions_(hold(subject_.backend, length, 1, 1, DType::I32, "positions")),
      losses_(hold(subject_.backend, length, 1, 1, DType::F32, "losses")) {}

void Runner::set_passage(const Passage& passage) {
  ensure(std::ssize(passage.tokens) == placement_.tokens, "a passage is as long as the runner's sequence");
  stream_.upload(tokens_.tensor, passage.tokens.data());
  stream_.upload(targets_.tensor, passage.targets.data());
  if (!passage.positions.empty()) stream_.upload(positions_.tensor, passage.positions.data());
  documents_ = std::count(passage.positions.begin(), passage.positions.end(), 0);
}

Tensor Runner::slice(Slices& slices, int index, int64_t cols, DType dtype) {
  Held& held = slices[index];
  if (held.tensor.cols >= cols) return held.tensor;
  Held wider = hold(subject_.backend, placement_.tokens, cols, stride_for(cols), dtype, "the stream");
  if (held.tensor.cols > 0) stream_.copy(wider.tensor.col_range({0, held.tensor.cols}), held.tensor, 1);
  stream_.finish();
  held = std::move(wider);
  return held.tensor;
}

void Runner::clear(Slices& slices) {
  for (auto& [index, held] : slices) stream_.zero(held.tensor);
}

void Runner::copy(Slices& to, const Slices& from) {
  clear(to);
  for (const auto& [index, held] : from) {
    stream_.copy(slice(to, index, held.tensor.cols, held.tensor.dtype).col_range({0, held.tensor.cols}), held.tensor,
                 1);
  }
}

// Side by side, and only those that the forward part names.
void Runner::place_buffers(const model::Unit& unit) {
  std::map<int, int64_t> offsets;
  int64_t bytes = 0;
  buffers_.assign(unit.buffers.size(), {});
  for (const model::Phase& phase : unit.forward) {
    for (const model::Ref& ref : phase.operands) {
      if (phase.training_only || ref.space != Space::Buffer || !offsets.try_emplace(ref.index, bytes).second) continue;
      const auto& [box, own_type] = unit.buffers[ref.index];
      const int64_t cols = box.cols.size();
      const Tensor shape{nullptr, box.rows.size(), cols, own_type ? cols : stride_for(cols),
                         own_type.value_or(placement_.execution.dtype)};
      buffers_[ref.index] = shape;
      bytes += round_up(shape.rows * shape.stride * device::size_of(shape.dtype), device::kAlignment);
    }
  }
  if (bytes > scratch_bytes_) {
    stream_.finish();
    scratch_.reset();
    scratch_ = subject_.backend.allocate(bytes, "activations");
    scratch_bytes_ = bytes;
  }
  for (const auto& [index, offset] : offsets) buffers_[index].data = scratch_.get() + offset;
}

Tensor Runner::tensor(const model::Ref& ref) {
  switch (ref.space) {
    case Space::Buffer:
      return buffers_[ref.index].view(ref.box);
    case Space::Weight: {
      const model::Weight& weight = unit_->weights[ref.index];
      const std::string& name = weight.parts.front().parameter.shape.name;
      std::byte* const data = subject_.weights.at(names_->contains(name) ? names_->at(name) : name);
      return Tensor::packed(data, weight.rows(), weight.cols(), unit_->dtype_of(ref)).view(ref.box);
    }
    case Space::Slice:
      return slices_->at(ref.index).tensor.view(ref.box);
    case Space::Table:
      return tables_.get(subject_.backend, unit_->tables[ref.index]).view(ref.box);
    case Space::Tokens:
      return tokens_.tensor.view(ref.box);
    case Space::Targets:
      return targets_.tensor.view(ref.box);
    case Space::Positions:
      return positions_.tensor.view(ref.box);
    default:
      ensure(ref.space == Space::Losses, "evaluation names no gradient");
      return losses_.tensor.view(ref.box);
  }
}

void Runner::run(const std::vector<model::ProbedUnit>& steps, Slices& slices, const Names& names, const Visit& visit) {
  slices_ = &slices;
  names_ = &names;
  std::vector<Tensor> operands;
  for (const auto& [unit, shown] : steps) {
    unit_ = &unit;
    for (const model::SliceAccess& access : unit.slices) slice(slices, access.slice, access.cols.end, access.dtype);
    place_buffers(unit);
    for (const model::Phase& phase : unit.forward) {
      if (phase.training_only) continue;
      operands.resize(phase.operands.size());
      for (size_t i = 0; i < operands.size(); ++i) operands[i] = tensor(phase.operands[i]);
      phase.compute()->run({.stream = stream_, .read_backs = &read_backs_, .documents = documents_}, operands);
    }
    if (visit) visit(shown);
    count_(static_cast<double>(unit.flops) * static_cast<double>(placement_.tokens));
  }
}

Values Runner::download(const Tensor& from) {
  Values values{from.rows, from.cols, std::vector<float>(from.size())};
  if (from.dtype == DType::F32) {
    stream_.download(values.all.data(), from);
    return values;
  }
  std::vector<uint16_t> halves(from.size());
  stream_.download(halves.data(), from);
  std::transform(halves.begin(), halves.end(), values.all.begin(),
                 [](uint32_t half) { return std::bit_cast<float>(half << 16); });
  return values;
}

Values Runner::read(const model::Ref& ref) { return download(tensor(ref)); }

double Runner::summed_loss() {
  const Values losses = download(losses_.tensor);
  return std::accumulate(losses.all.begin(), losses.all.end(), 0.0);
}

}  // namespace cinch::tools::depth
