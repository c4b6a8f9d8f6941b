#include "tools/analyze/criticality/stack_runner.h"

#include <algorithm>

namespace cinch::tools::criticality {
namespace {

using depth::hold;
using device::DType;
using device::Tensor;
using Space = model::Ref::Space;

constexpr int64_t kMostKeptBytes = int64_t{1} << 30;

// Rows start on a cache line, which is aligned enough for a GPU.
int64_t stride_for(int64_t cols) { return round_up(cols, 16); }

Tensor shape_of(const model::Buffer& buffer) {
  const int64_t cols = buffer.box.cols.size();
  return {nullptr, buffer.box.rows.size(), cols, buffer.dtype ? cols : stride_for(cols),
          buffer.dtype.value_or(DType::F32)};
}

int64_t aligned_bytes(int64_t values) { return round_up(values * device::kF32Bytes, device::kAlignment); }

}  // namespace

Weights drawn_weights(uint64_t seed) {
  return [seed](const Parameter& parameter, const Box& box, std::span<float> values) {
    initial_values(parameter, seed, box, values);
  };
}

double mean_square(std::span<const float> values) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t i = 0; i < values.size(); ++i) sum += double{values[i]} * values[i];  // NOLINT(modernize-loop-convert)
  return sum / static_cast<double>(values.size());
}

Bench::Bench(const Stack& stack, device::Backend& backend)
    : stack_(stack),
      backend_(backend),
      stream_(backend.stream()),
      rows_(stack.placement.tokens),
      tokens_(hold(backend_, rows_, 1, 1, DType::I32, "tokens")),
      positions_(hold(backend_, rows_, 1, 1, DType::I32, "positions")) {
  std::vector<const model::Unit*> units;
  units.reserve(stack.rows.size() + stack.ending.size());
  for (const Row& row : stack.rows) units.push_back(&row.unit);
  for (const model::ProbedUnit& step : stack.ending) units.push_back(&step.unit);
  lay_out(units);
  hold_slices(units);
}

void Bench::lay_out(const std::vector<const model::Unit*>& units) {
  int64_t all_weights = 0;
  int64_t largest_weight = 0;
  for (const model::Unit* unit : units) {
    for (const model::Weight& weight : unit->weights) {
      all_weights += aligned_bytes(weight.rows() * weight.cols());
      largest_weight = std::max(largest_weight, aligned_bytes(weight.rows() * weight.cols()));
    }
  }
  keeps_weights_ = all_weights <= kMostKeptBytes;
  int64_t weight_bytes = 0;
  int64_t buffer_bytes = 0;
  for (const model::Unit* unit : units) {
    Layout& layout = layouts_[unit];
    int64_t end = keeps_weights_ ? weight_bytes : 0;
    for (const model::Weight& weight : unit->weights) {
      layout.weights.push_back(std::exchange(end, end + aligned_bytes(weight.rows() * weight.cols())));
    }
    weight_bytes = std::max(weight_bytes, std::exchange(end, 0));
    for (const model::Buffer& buffer : unit->buffers) {
      const Tensor shape = shape_of(buffer);
      layout.buffers.push_back(std::exchange(end, end + aligned_bytes(shape.rows * shape.stride)));
    }
    buffer_bytes = std::max(buffer_bytes, end);
  }
  weights_ = backend_.allocate(weight_bytes, "the weights");
  buffers_ = backend_.allocate(buffer_bytes, "activations");
  unused_gradients_ = backend_.allocate(largest_weight, "the gradients of gains");
}

void Bench::hold_slices(const std::vector<const model::Unit*>& units) {
  std::map<int, int64_t> widths{{model::kStream, model::widest(stack_.model)}};
  const auto cover = [&](int slice, Range cols) { widths[slice] = std::max(widths[slice], cols.end); };
  for (const model::Unit* unit : units) {
    for (const model::SliceAccess& access : unit->slices) cover(access.slice, access.cols);
  }
  for (const Term& term : stack_.rows.back().after.all) cover(term.slice, term.cols);
  for (const auto& [slice, cols] : widths) {
    for (Slices* slices : {&slices_, &gradients_[kWholeStack], &gradients_[kOneBranch]}) {
      (*slices)[slice] = hold(backend_, rows_, cols, stride_for(cols), DType::F32, "the stream");
    }
  }
}

void Bench::set_batch(const Batch& batch) {
  ensure(std::ssize(batch.tokens) == rows_, "a batch is as large as the stack's");
  stream_.upload(tokens_.tensor, batch.tokens.data());
  if (!batch.positions.empty()) stream_.upload(positions_.tensor, batch.positions.data());
  documents_ = std::count(batch.positions.begin(), batch.positions.end(), 0);
  used_tokens_ = batch.tokens;
  std::sort(used_tokens_.begin(), used_tokens_.end());
  used_tokens_.erase(std::unique(used_tokens_.begin(), used_tokens_.end()), used_tokens_.end());
  layouts_.at(&stack_.rows.front().unit).is_loaded = false;
}

void Bench::set_weights(Weights weights) {
  source_ = std::move(weights);
  for (auto& [unit, layout] : layouts_) layout.is_loaded = false;
}

void Bench::clear_stream() {
  for (auto& [slice, held] : slices_) stream_.zero(held.tensor);
}

// Of the embedding, only the rows that the batch uses.
void Bench::load(const model::Unit& unit) {
  Layout& layout = layouts_.at(&unit);
  const bool is_there = layout.is_loaded && (keeps_weights_ || unit_ == &unit);
  unit_ = &unit;
  layout.is_loaded = true;
  if (is_there) return;
  Values values;
  const auto fetch = [&](const Parameter& parameter, const Box& box, const Tensor& to) {
    values.resize(box.size());
    source_(parameter, box, values);
    stream_.upload(to, values.data());
  };
  for (size_t index = 0; index < unit.weights.size(); ++index) {
    const model::Weight& weight = unit.weights[index];
    const Tensor whole = Tensor::packed(weights_.get() + layout.weights[index], weight.rows(), weight.cols());
    int64_t row = 0;
    for (const auto& [parameter, box] : weight.parts) {
      if (&unit != &stack_.rows.front().unit) {
        fetch(parameter, box, whole.row_range(Range{0, box.rows.size()}.shifted(row)));
        row += box.rows.size();
        continue;
      }
      for (const int32_t id : used_tokens_) fetch(parameter, {{id, id + 1}, box.cols}, whole.row_range({id, id + 1}));
    }
  }
}

Tensor Bench::tensor(const model::Ref& ref, Lane lane) {
  const Layout& layout = layouts_.at(unit_);
  switch (ref.space) {
    case Space::Buffer: {
      Tensor whole = shape_of(unit_->buffers[ref.index]);
      whole.data = buffers_.get() + layout.buffers[ref.index];
      return whole.view(ref.box);
    }
    case Space::Weight:
    case Space::WeightGradient: {
      const model::Weight& weight = unit_->weights[ref.index];
      std::byte* data =
          ref.space == Space::Weight ? weights_.get() + layout.weights[ref.index] : unused_gradients_.get();
      return Tensor::packed(data, weight.rows(), weight.cols()).view(ref.box);
    }
    case Space::Slice:
      return slices_.at(ref.index).tensor.view(ref.box);
    case Space::SliceGradient:
      return gradients_.at(lane).at(ref.index).tensor.view(ref.box);
    case Space::Table:
      return tables_.get(backend_, unit_->tables[ref.index]).view(ref.box);
    case Space::Tokens:
      return tokens_.tensor.view(ref.box);
    default:
      ensure(ref.space == Space::Positions, "only the head names targets and losses");
      return positions_.tensor.view(ref.box);
  }
}

// The pass's scales are zero, which leaves the routers' own loss out of the gradient.
void Bench::run(const model::Phase& phase, Lane lane) {
  std::vector<Tensor> operands;
  operands.reserve(phase.operands.size());
  for (const model::Ref& ref : phase.operands) operands.push_back(tensor(ref, lane));
  phase.compute()->run({.stream = stream_, .read_backs = &read_backs_, .documents = documents_}, operands);
}

void Bench::forward(const model::Unit& unit, const Visit& visit) {
  load(unit);
  for (const model::Phase& phase : unit.forward) {
    if (phase.training_only) continue;
    run(phase, kOneBranch);
    if (!visit) continue;
    for (const auto& [group, output] : products_of(unit, phase)) visit(group, read(output));
  }
}

void Bench::backward(const model::Unit& unit, Lane lane) {
  ensure(&unit == unit_, "backward follows its forward");
  for (const model::Phase& phase : unit.backward) run(phase, lane);
}

Values Bench::download(const Tensor& from) {
  Values values(from.size());
  stream_.download(values.data(), from);
  return values;
}

Values Bench::read(const model::Ref& ref) { return download(tensor(ref, kOneBranch)); }

Values Bench::gather(const Slices& slices, const model::Terms& terms, int64_t width, bool averaged) {
  Values sum(rows_ * width);
  std::vector<float> counts(width);
  for (const auto& [slice, cols] : first_columns(terms, width)) {
    Values term = download(slices.at(slice).tensor.col_range(cols));
    if (terms.all.size() == 1 && cols.size() == width) return term;
    for (int64_t t = 0; t < rows_; ++t) {
      for (int64_t i = 0; i < cols.size(); ++i) sum[t * width + i] += term[t * cols.size() + i];
    }
    for (int64_t i = 0; i < cols.size(); ++i) counts[i] += 1;
  }
  for (int64_t t = 0; t < rows_ && averaged; ++t) {
    for (int64_t i = 0; i < width; ++i) sum[t * width + i] /= std::max(counts[i], 1.0F);
  }
  return sum;
}

Values Bench::read_stream(const model::Terms& terms, int64_t width) {
  return gather(slices_, terms, width, terms.averaged);
}

Values Bench::read_gradient(const model::Terms& terms, int64_t width, Lane lane) {
  return gather(gradients_.at(lane), terms, width, !terms.averaged);
}

void Bench::set_gradient(const model::Terms& terms, const Values& gradient, Lane lane) {
  Slices& slices = gradients_.at(lane);
  for (auto& [slice, held] : slices) stream_.zero(held.tensor);
  const int64_t width = std::ssize(gradient) / rows_;
  const float scale = terms.averaged ? 1 / static_cast<float>(terms.all.size()) : 1;
  for (const auto& [slice, cols] : first_columns(terms, width)) {
    Values part(rows_ * cols.size());
    for (int64_t t = 0; t < rows_; ++t) {
      for (int64_t i = 0; i < cols.size(); ++i) part[t * cols.size() + i] = scale * gradient[t * width + i];
    }
    stream_.upload(slices.at(slice).tensor.col_range(cols), part.data());
  }
}

Bench::Saved Bench::save(std::span<const Term> terms) {
  Saved saved;
  saved.reserve(terms.size());
  for (const Term& term : terms) saved.emplace_back(term, download(slices_.at(term.slice).tensor.col_range(term.cols)));
  return saved;
}

Bench::Saved Bench::save_all() {
  std::vector<Term> terms;
  terms.reserve(slices_.size());
  for (const auto& [slice, held] : slices_) terms.push_back({slice, {0, held.tensor.cols}});
  return save(terms);
}

void Bench::restore(const Saved& saved, float scale) {
  for (auto [term, values] : saved) {
    for (float& value : values) value *= scale;
    stream_.upload(slices_.at(term.slice).tensor.col_range(term.cols), values.data());
  }
}

}  // namespace cinch::tools::criticality
