#include "optim/optimizer.h"

#include <utility>

namespace cinch::optim {

using device::Tensor;

Keys OptimizerSettings::keys() {
  return {"optimizer.kind",         "optimizer.betas",       "optimizer.eps",
          "optimizer.momentum",     "optimizer.dampening",   "optimizer.nesterov",
          "optimizer.weight_decay", "optimizer.decay_norms", "optimizer.clip"};
}

OptimizerSettings OptimizerSettings::read(Settings& settings) {
  OptimizerSettings optimizer;
  if (settings.choice("optimizer.kind", {"adamw", "sgd"}) == "adamw") {
    const std::vector<double> betas = settings.reals("optimizer.betas", kBelowOne, {{0.9, 0.999}});
    if (betas.size() != 2) settings.refuse("optimizer.betas", "expected two numbers, such as [0.9, 0.95]");
    optimizer.beta1 = betas[0];
    optimizer.beta2 = betas[1];
    // With an eps that f32 rounds to zero, a weight without gradient would become 0 / 0.
    optimizer.eps = settings.real("optimizer.eps", {.min = 1e-30}, 1e-8);
  } else {
    optimizer.kind = Kind::Sgd;
    optimizer.momentum = settings.real("optimizer.momentum", kBelowOne, 0);
    optimizer.dampening = settings.real("optimizer.dampening", {.max = 1}, 0);
    optimizer.nesterov = settings.flag("optimizer.nesterov", false);
    if (optimizer.nesterov && (optimizer.momentum == 0 || optimizer.dampening != 0)) {
      settings.refuse("optimizer.nesterov", "needs optimizer.momentum above 0 and no optimizer.dampening");
    }
  }
  optimizer.weight_decay =
      settings.real("optimizer.weight_decay", kNonNegative, optimizer.kind == Kind::AdamW ? 0.01 : 0);
  optimizer.decay_norms = settings.flag("optimizer.decay_norms", false);
  optimizer.clip = settings.real("optimizer.clip", kNonNegative, 1);
  return optimizer;
}

std::vector<std::string> OptimizerSettings::state_names() const {
  if (kind == Kind::AdamW) return {"adam_mean", "adam_variance"};
  if (momentum > 0) return {"sgd_velocity"};
  return {};
}

Optimizer::Optimizer(const OptimizerSettings& settings, std::vector<Trainable> parts, device::DType dtype,
                     device::Backend& backend)
    : settings_(settings),
      parts_(std::move(parts)),
      stream_(backend.stream()),
      offsets_{0},
      has_masters_(dtype != device::DType::F32) {
  for (const Trainable& part : parts_) {
    offsets_.push_back(offsets_.back() + device::aligned_values(part.box.size()) * device::kF32Bytes);
  }
  states_ = backend.allocate(offsets_.back() * settings.f32_copies(dtype), "the optimizer's state");
  squared_norm_ = backend.allocate(device::kF32Bytes, "the gradient norm");
}

Tensor Optimizer::state(size_t part, size_t index) const {
  const Box& box = parts_[part].box;
  return Tensor::packed(states_.get() + index * offsets_.back() + offsets_[part], box.rows.size(), box.cols.size());
}

Tensor Optimizer::master(size_t part) const {
  return has_masters_ ? state(part, settings_.state_names().size()) : parts_[part].weight;
}

void Optimizer::refresh_weights() {
  for (size_t i = 0; i < parts_.size() && has_masters_; ++i) stream_.copy(parts_[i].weight, master(i), 1);
}

Tensor Optimizer::measure_gradient() {
  const Tensor sum = Tensor::packed(squared_norm_.get(), 1, 1);
  stream_.zero(sum);
  for (const Trainable& part : parts_) stream_.sum_squares(sum, part.gradient);
  return sum;
}

void Optimizer::step(double rate, int64_t update) {
  for (size_t i = 0; i < parts_.size(); ++i) {
    const Trainable& part = parts_[i];
    const device::Update common{
        .weight = master(i),
        .gradient = part.gradient,
        .copy = has_masters_ ? part.weight : Tensor{},
        .squared_norm = Tensor::packed(squared_norm_.get(), 1, 1),
        .clip = settings_.clip,
        .rate = rate * part.parameter->rate_factor,
        .decay = part.parameter->is_gain && !settings_.decay_norms ? 0 : settings_.weight_decay};
    if (settings_.kind == OptimizerSettings::Kind::AdamW) {
      stream_.adamw({common, state(i, 0), state(i, 1), settings_.beta1, settings_.beta2, settings_.eps, update});
    } else {
      const Tensor velocity = settings_.momentum > 0 ? state(i, 0) : Tensor{};
      stream_.sgd({common, velocity, settings_.momentum, update == 1 ? 0 : settings_.dampening, settings_.nesterov});
    }
  }
}

}  // namespace cinch::optim
