#include "tools/analyze/criticality/stack_runner.h"

#include <algorithm>
#include <set>

#include "model/layers/linear.h"

namespace cinch::tools::criticality {
namespace {

// Whether all weights may stay on the device.
bool is_small(const Stack& stack) {
  constexpr int64_t kMostKeptBytes = int64_t{1} << 30;
  int64_t values = 0;
  for (const Row& row : stack.rows) {
    for (const model::Weight& weight : row.unit.weights) values += weight.rows() * weight.cols();
  }
  return values * device::kF32Bytes <= kMostKeptBytes;
}

}  // namespace

parallel::ReadWeights drawn_weights(uint64_t seed) {
  return [seed](const Parameter& parameter, const Box& box, std::span<float> values) {
    initial_values(parameter, seed, box, values);
  };
}

StackRunner::StackRunner(const Stack& stack, device::Backend& backend)
    : stack_(stack),
      stream_(backend.stream()),
      runner_(backend, stack.placement, true),
      loader_(backend, is_small(stack)) {}

void StackRunner::set_batch(const parallel::TokenBatch& batch) {
  runner_.set_batch(batch);
  const std::set<int32_t> used(batch.tokens.begin(), batch.tokens.end());
  used_tokens_.assign(used.begin(), used.end());
}

void StackRunner::forward(const model::Unit& unit, const Visit& visit) {
  // The first expert stands for all. A residual design's own matrices start as constants.
  const auto visit_outputs = [&](const model::Phase& phase) {
    const std::optional<model::LinearOperands> linear = model::linear_of(phase);
    if (!visit || !linear || linear->weight.space != model::Ref::Space::Weight) return;
    int64_t first = -linear->weight.box.rows.begin;
    const model::Weight& weight = unit.weights[linear->weight.index];
    for (const model::WeightPart& part : weight.parts) {
      const Range cols = intersect(part.box.rows.shifted(first), {0, linear->out.width()});
      if (!cols.empty() && part.parameter.role != Role::Connection) visit(part.parameter, read(linear->out.cols(cols)));
      first += weight.rows_of(part);
    }
  };
  const bool is_embedding = &unit == &stack_.rows.front().unit;
  runner_.forward(unit, is_embedding ? loader_.load(unit, used_tokens_) : loader_.load(unit), slices_, visit_outputs);
}

Values StackRunner::sum(Slices& slices, const model::Terms& terms, int64_t width, bool averaged) {
  const int64_t tokens = stack_.placement.tokens;
  Values sum(tokens * width);
  std::vector<float> counts(width);
  for (const auto& [slice, cols] : first_columns(terms, width)) {
    Values term = runner_.download(runner_.columns(slices, slice, cols)).values;
    if (terms.all.size() == 1 && cols.size() == width) return term;
    for (int64_t t = 0; t < tokens; ++t) {
      for (int64_t i = 0; i < cols.size(); ++i) sum[t * width + i] += term[t * cols.size() + i];
    }
    for (int64_t i = 0; i < cols.size(); ++i) counts[i] += 1;
  }
  for (int64_t t = 0; t < tokens && averaged; ++t) {
    for (int64_t i = 0; i < width; ++i) sum[t * width + i] /= std::max(counts[i], 1.0F);
  }
  return sum;
}

Values StackRunner::read_gradient(const model::Terms& terms, int64_t width, Backward pass) {
  return sum(gradients_.at(pass), terms, width, !terms.averaged);
}

void StackRunner::set_gradient(const model::Terms& terms, const Values& gradient, Backward pass) {
  runner_.clear(gradients_.at(pass));
  const int64_t tokens = stack_.placement.tokens;
  const int64_t width = std::ssize(gradient) / tokens;
  const float scale = terms.averaged ? 1 / static_cast<float>(terms.all.size()) : 1;
  for (const auto& [slice, cols] : first_columns(terms, width)) {
    Values part(tokens * cols.size());
    for (int64_t t = 0; t < tokens; ++t) {
      for (int64_t i = 0; i < cols.size(); ++i) part[t * cols.size() + i] = scale * gradient[t * width + i];
    }
    stream_.upload(runner_.columns(gradients_.at(pass), slice, cols), part.data());
  }
}

StackRunner::Saved StackRunner::save(std::span<const Term> terms) {
  Saved saved;
  for (const Term& term : terms) {
    saved.emplace_back(term, runner_.download(runner_.columns(slices_, term.slice, term.cols)).values);
  }
  return saved;
}

StackRunner::Saved StackRunner::save_all() {
  std::vector<Term> terms;
  for (const auto& [slice, owned] : slices_) terms.push_back({slice, {0, owned.tensor.cols}});
  return save(terms);
}

void StackRunner::restore(const Saved& saved, float scale) {
  for (auto [term, values] : saved) {
    for (float& value : values) value *= scale;
    stream_.upload(runner_.columns(slices_, term.slice, term.cols), values.data());
  }
}

}  // namespace cinch::tools::criticality
