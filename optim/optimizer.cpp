#include "optim/optimizer.h"

#include <algorithm>
#include <numeric>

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

Optimizer::Optimizer(const OptimizerSettings& settings, std::vector<Trainable> parts, device::Backend& backend)
    : settings_(settings), parts_(std::move(parts)), stream_(backend.stream()), offsets_{0} {
  for (const Trainable& part : parts_) {
    offsets_.push_back(offsets_.back() + device::aligned_values(part.box.size()) * device::kF32Bytes);
  }
  states_ = backend.allocate(offsets_.back() * std::ssize(settings.state_names()), "the optimizer's state");
  squares_ = backend.allocate(std::ssize(parts_) * device::kF32Bytes, "the gradient norm");
}

Tensor Optimizer::state(size_t part, size_t index) const {
  const Box& box = parts_[part].box;
  return Tensor::packed(states_.get() + index * offsets_.back() + offsets_[part], box.rows.size(), box.cols.size());
}

double Optimizer::squared_gradient_norm() {
  if (parts_.empty()) return 0;
  const Tensor squares = Tensor::packed(squares_.get(), 1, std::ssize(parts_));
  for (int64_t i = 0; i < squares.cols; ++i) stream_.sum_squares(squares.col_range({i, i + 1}), parts_[i].gradient);
  std::vector<float> values(parts_.size());
  stream_.download(values.data(), squares);
  return std::accumulate(values.begin(), values.end(), 0.0);
}

void Optimizer::step(double rate, double gradient_norm, int64_t update) {
  const double scale = settings_.clip > 0 ? std::min(1.0, settings_.clip / (gradient_norm + 1e-6)) : 1;
  for (size_t i = 0; i < parts_.size(); ++i) {
    const Trainable& part = parts_[i];
    const double own_rate = rate * part.parameter->rate_factor;
    const double decay = part.parameter->is_gain && !settings_.decay_norms ? 0 : settings_.weight_decay;
    if (settings_.kind == OptimizerSettings::Kind::AdamW) {
      stream_.adamw({.weight = part.weight,
                     .gradient = part.gradient,
                     .mean = state(i, 0),
                     .variance = state(i, 1),
                     .gradient_scale = scale,
                     .rate = own_rate,
                     .decay = decay,
                     .beta1 = settings_.beta1,
                     .beta2 = settings_.beta2,
                     .eps = settings_.eps,
                     .step = update});
    } else {
      stream_.sgd({.weight = part.weight,
                   .gradient = part.gradient,
                   .velocity = settings_.momentum > 0 ? state(i, 0) : Tensor{},
                   .gradient_scale = scale,
                   .rate = own_rate,
                   .decay = decay,
                   .momentum = settings_.momentum,
                   .dampening = update == 1 ? 0 : settings_.dampening,
                   .nesterov = settings_.nesterov});
    }
  }
}

}  // namespace cinch::optim
