#include "parallel/runtime/eager_runner.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "parallel/runtime/tables.h"

namespace cinch::parallel {

using device::DType;
using device::Tensor;

std::byte* Scratch::reserve(device::Backend& backend, int64_t bytes, const char* purpose) {
  if (bytes > bytes_) {
    backend.stream().finish();
    memory_.reset();
    memory_ = backend.allocate(bytes, purpose);
    bytes_ = bytes;
  }
  return memory_.get();
}

EagerRunner::EagerRunner(device::Backend& backend, const model::Placement& placement, bool with_backward)
    : backend_(backend), stream_(backend.stream()), placement_(placement), with_backward_(with_backward) {
  for (const Space space : {Space::Tokens, Space::Targets, Space::Positions, Space::Losses}) {
    per_token_[space] = allocate(placement.tokens, 1, 1, space == Space::Losses ? DType::F32 : DType::I32, "tokens");
  }
}

EagerRunner::OwnedTensor EagerRunner::allocate(int64_t rows, int64_t cols, int64_t stride, DType dtype,
                                               const char* purpose) {
  device::Memory memory = backend_.allocate(rows * stride * device::size_of(dtype), purpose);
  const Tensor whole{memory.get(), rows, cols, stride, dtype};
  return {std::move(memory), whole};
}

void EagerRunner::set_batch(const TokenBatch& batch) {
  ensure(std::ssize(batch.tokens) == placement_.tokens, "a batch is as large as the runner's");
  stream_.upload(per_token_[Space::Tokens].tensor, batch.tokens.data());
  if (!batch.targets.empty()) stream_.upload(per_token_[Space::Targets].tensor, batch.targets.data());
  if (!batch.positions.empty()) stream_.upload(per_token_[Space::Positions].tensor, batch.positions.data());
  positions_.assign(batch.positions.begin(), batch.positions.end());
}

Tensor EagerRunner::columns(Slices& slices, int slice, Range cols, DType dtype) {
  OwnedTensor& owned = slices[slice];
  if (owned.tensor.cols < cols.end) {
    const int64_t stride = placement_.execution.traits().row_stride(cols.end, dtype);
    OwnedTensor wider = allocate(placement_.tokens, cols.end, stride, dtype, "the stream");
    if (owned.memory) stream_.copy(wider.tensor.col_range({0, owned.tensor.cols}), owned.tensor, 1);
    stream_.finish();
    owned = std::move(wider);
  }
  return owned.tensor.col_range(cols);
}

void EagerRunner::clear(Slices& slices) {
  for (auto& [slice, owned] : slices) stream_.zero(owned.tensor);
}

void EagerRunner::copy(Slices& to, const Slices& from) {
  clear(to);
  for (const auto& [slice, owned] : from) {
    stream_.copy(columns(to, slice, {0, owned.tensor.cols}, owned.tensor.dtype), owned.tensor, 1);
  }
}

// Side by side: the buffers that the phases to run name, and the gradients of norm weights, which nobody reads.
void EagerRunner::place_temporaries() {
  std::vector<model::Ref> refs;
  for (const auto* phases : {&unit_->forward, &unit_->backward}) {
    for (const model::Phase& phase : *phases) {
      if (!phase.training_only) refs.insert(refs.end(), phase.operands.begin(), phase.operands.end());
    }
    if (!with_backward_) break;
  }
  temporaries_.clear();
  for (const model::Ref& ref : refs) {
    if (ref.space == Space::WeightGradient) {
      const model::Weight& weight = unit_->weights[ref.index];
      temporaries_[{ref.space, ref.index}] = Tensor::packed(nullptr, weight.rows(), weight.cols());
    } else if (ref.space == Space::Buffer) {
      const auto& [box, packed_type] = unit_->buffers[ref.index];
      Tensor& whole = temporaries_[{ref.space, ref.index}];
      whole = Tensor::packed(nullptr, box.rows.size(), box.cols.size(), unit_->dtype_of(ref));
      if (!packed_type) whole.stride = placement_.execution.traits().row_stride(whole.cols, whole.dtype);
    }
  }
  const auto bytes_of = [](const Tensor& whole) {
    return round_up(whole.rows * whole.stride * device::size_of(whole.dtype), device::kAlignment);
  };
  int64_t bytes = 0;
  for (const auto& [key, whole] : temporaries_) bytes += bytes_of(whole);
  std::byte* next = scratch_.reserve(backend_, bytes, "activations");
  for (auto& [key, whole] : temporaries_) whole.data = std::exchange(next, next + bytes_of(whole));
}

Tensor EagerRunner::tensor(const model::Ref& ref) {
  switch (ref.space) {
    case Space::Buffer:
    case Space::WeightGradient:
      return temporaries_.at({ref.space, ref.index}).view(ref.box);
    case Space::Weight: {
      const model::Weight& weight = unit_->weights[ref.index];
      return Tensor::packed(weights_[ref.index], weight.rows(), weight.cols(), unit_->dtype_of(ref)).view(ref.box);
    }
    case Space::Slice:
      return slices_->at(ref.index).tensor.view(ref.box);
    case Space::SliceGradient:
      return gradients_->at(ref.index).tensor.view(ref.box);
    case Space::Table:
      return tables_.at(unit_->tables[ref.index].name).tensor.view(ref.box);
    default:
      return per_token_.at(ref.space).tensor.view(ref.box);
  }
}

void EagerRunner::run(const std::vector<model::Phase>& phases,
                      const std::function<void(const model::Phase&)>& after_phase) {
  std::vector<Tensor> operands;
  for (const model::Phase& phase : phases) {
    if (phase.training_only) continue;
    ensure(phase.compute() != nullptr, "units for one rank do not communicate");
    operands.clear();
    for (const model::Ref& ref : phase.operands) operands.push_back(tensor(ref));
    phase.compute()->run({.stream = stream_, .read_backs = &read_backs_, .positions = positions_}, operands);
    if (after_phase) after_phase(phase);
  }
}

void EagerRunner::forward(const model::Unit& unit, std::vector<std::byte*> weights, Slices& slices,
                          const std::function<void(const model::Phase&)>& after_phase) {
  unit_ = &unit;
  weights_ = std::move(weights);
  slices_ = &slices;
  for (const model::SliceAccess& access : unit.slices) columns(slices, access.slice, access.cols, access.dtype);
  for (const model::Table& table : unit.tables) {
    if (tables_.contains(table.name)) continue;
    tables_[table.name] = allocate(table.rows, table.cols, table.cols, table.dtype, "a table");
    upload_table(stream_, table, tables_[table.name].tensor);
  }
  place_temporaries();
  run(unit.forward, after_phase);
}

void EagerRunner::backward(Slices& gradients) {
  gradients_ = &gradients;
  for (const model::SliceAccess& access : unit_->slices) columns(gradients, access.slice, access.cols, access.dtype);
  run(unit_->backward, {});
}

HostMatrix EagerRunner::download(const Tensor& from) {
  HostMatrix matrix{from.rows, from.cols, std::vector<float>(from.size())};
  if (from.dtype == DType::F32) {
    stream_.download(matrix.values.data(), from);
    return matrix;
  }
  ensure(from.dtype == DType::BF16, "only real numbers are read");
  std::vector<uint16_t> halves(from.size());
  stream_.download(halves.data(), from);
  std::ranges::transform(halves, matrix.values.begin(), [](uint32_t half) { return std::bit_cast<float>(half << 16); });
  return matrix;
}

double EagerRunner::summed_loss() {
  const HostMatrix losses = download(per_token_[Space::Losses].tensor);
  return std::accumulate(losses.values.begin(), losses.values.end(), 0.0);
}

}  // namespace cinch::parallel
