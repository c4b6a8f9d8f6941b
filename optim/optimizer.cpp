#include "optim/optimizer.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

namespace cinch::optim {

using device::Tensor;
using Kind = OptimizerSettings::Kind;

namespace {

bool follows(const Trainable& before, const Trainable& part) {
  return part.gradient.data == before.gradient.data + before.values * device::kF32Bytes;
}

bool decays(Decay decay, const OptimizerSettings& settings) {
  return decay == Decay::Always || (decay == Decay::OnRequest && settings.decay_norms);
}

// It goes by one whole matrix, without padding.
double muon_scale(const Parameter& parameter, OptimizerSettings::MuonScale convention) {
  if (convention == OptimizerSettings::MuonScale::Sliding) return parameter.factors.muon;
  const Box whole = parameter.shape.whole();
  const double rows = static_cast<double>(whole.rows.size()) / static_cast<double>(parameter.hidden_matrices);
  const auto cols = static_cast<double>(whole.cols.size());
  if (convention == OptimizerSettings::MuonScale::Original) return std::sqrt(std::max(1.0, rows / cols));
  return 0.2 * std::sqrt(std::max(rows, cols));
}

// The `values` that start where `first` does.
Tensor extended(const Tensor& first, int64_t values) { return Tensor::packed(first.data, 1, values, first.dtype); }

}  // namespace

Optimizer::Optimizer(const OptimizerSettings& settings, std::vector<Trainable> parts, device::DType dtype,
                     device::Backend& backend)
    : settings_(settings),
      parts_(std::move(parts)),
      stream_(backend.stream()),
      has_masters_(dtype != device::DType::F32) {
  for (size_t i = 0; i < parts_.size(); ++i) {
    const Rule rule = rule_for(settings_, *parts_[i].parameter);
    if (i == 0 || !follows(parts_[i - 1], parts_[i]) || parts_[i - 1].is_copy != parts_[i].is_copy ||
        rule != runs_.back().rule || is_wide(i - 1) || is_wide(i)) {
      runs_.push_back({i, 0, rule});
    }
    runs_.back().values += parts_[i].values;
  }
  states_ = backend.allocate(place_copies(), "the optimizer's state");
  squared_norm_ = backend.allocate(device::kF32Bytes, "the gradient norm");
}

// The decay is divided by the factor, so that the shrinkage per step does not depend on it. A factor of zero freezes.
Rule rule_for(const OptimizerSettings& settings, const Parameter& parameter) {
  const Kind kind = settings.kind_for(parameter);
  const double factor = kind == Kind::Muon  ? muon_scale(parameter, settings.muon_scale)
                        : kind == Kind::Sgd ? parameter.factors.sgd
                                            : parameter.factors.adam;
  Rule rule{kind, parameter.lr_factor * factor};
  if (factor > 0 && decays(parameter.decay, settings)) rule.decay = settings.weight_decay / factor;
  if (kind == Kind::AdamW) {
    rule.lr *= settings.adamw_ratio;
    rule.eps = std::max<double>(settings.eps * parameter.factors.eps, std::numeric_limits<float>::min());
  }
  return rule;
}

// Neighbours in the flat buffers that keep the same states are neighbours in each of those, too.
int64_t Optimizer::place_copies() {
  int64_t bytes = 0;
  places_.reserve(parts_.size());
  for (size_t first = 0, end = 0; first < parts_.size(); first = end) {
    const Parameter& parameter = *parts_[first].parameter;
    int64_t step = 0;
    do {
      places_.push_back({bytes + step});
      step += parts_[end++].values * device::kF32Bytes;
    } while (end < parts_.size() && follows(parts_[end - 1], parts_[end]) &&
             settings_.kind_for(*parts_[end].parameter) == settings_.kind_for(parameter));
    step = round_up(step, device::kAlignment);
    for (size_t i = first; i < end; ++i) places_[i].step = step;
    bytes += step * (std::ssize(settings_.state_names(parameter)) + (has_masters_ ? 1 : 0));
  }
  return bytes;
}

Tensor Optimizer::copy_of(size_t part, size_t index) const {
  Tensor copy = parts_[part].gradient;
  copy.data = states_.get() + places_[part].offset + index * places_[part].step;
  return copy;
}

Tensor Optimizer::state(size_t part, size_t index) const { return copy_of(part, index + (has_masters_ ? 1 : 0)); }

Tensor Optimizer::master(size_t part) const { return has_masters_ ? copy_of(part, 0) : parts_[part].weight; }

void Optimizer::refresh_weights() {
  for (size_t i = 0; i < parts_.size() && has_masters_; ++i) stream_.copy(parts_[i].weight, master(i), 1);
}

Tensor Optimizer::measure_gradient() {
  const Tensor sum = Tensor::packed(squared_norm_.get(), 1, 1);
  stream_.zero(sum);
  for (const Run& run : runs_) {
    if (!parts_[run.first].is_copy) stream_.sum_squares(sum, extended(parts_[run.first].gradient, run.values));
  }
  return sum;
}

Tensor Optimizer::state_of(const Run& run, size_t index) const { return extended(state(run.first, index), run.values); }

device::Update Optimizer::update_of(const Run& run, double lr) const {
  const Trainable& part = parts_[run.first];
  return {.weight = extended(master(run.first), run.values),
          .gradient = extended(part.gradient, run.values),
          .copy = has_masters_ && !is_wide(run.first) ? extended(part.weight, run.values) : Tensor{},
          .squared_norm = Tensor::packed(squared_norm_.get(), 1, 1),
          .clip = settings_.clip,
          .lr = lr * run.rule.lr,
          .decay = run.rule.decay};
}

void Optimizer::step(double lr, int64_t update, const std::function<void()>& orthogonalize) {
  for (const Run& run : runs_) {
    device::Update common = update_of(run, lr);
    if (run.rule.kind == Kind::AdamW) {
      stream_.adamw(
          {common, state_of(run, 0), state_of(run, 1), settings_.beta1, settings_.beta2, run.rule.eps, update});
    } else if (run.rule.kind == Kind::Sgd) {
      const Tensor velocity = settings_.momentum > 0 ? state_of(run, 0) : Tensor{};
      stream_.sgd({common, velocity, settings_.momentum, update == 1 ? 0 : settings_.dampening, settings_.nesterov});
    } else {
      common.weight = state_of(run, 0);
      common.copy = {};
      stream_.momentum({common, settings_.momentum, settings_.nesterov});
    }
    if (is_wide(run.first)) stream_.copy(parts_[run.first].weight, master(run.first), 1);
  }
  if (settings_.kind != Kind::Muon) return;
  ensure(orthogonalize != nullptr, "Muon's caller runs the iteration");
  orthogonalize();
  // w -= lr s (O + decay / s w) is a plain step of SGD, on what is no longer a gradient to be clipped.
  for (const Run& run : runs_) {
    if (run.rule.kind != Kind::Muon) continue;
    device::Update common = update_of(run, lr);
    common.clip = 0;
    stream_.sgd({common});
  }
}

}  // namespace cinch::optim
