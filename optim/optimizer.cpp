#include "optim/optimizer.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace cinch::optim {

using device::Tensor;
using Kind = OptimizerSettings::Kind;

namespace {

double weight_decay_of(const Parameter& parameter, const OptimizerSettings& settings) {
  if (parameter.role == Role::RouterBias) return 0;
  const bool decays = parameter.decay == Decay::Always || (parameter.decay == Decay::OnRequest && settings.decay_norms);
  return settings.tensors.weight_decay(parameter.shape.name).value_or(decays ? settings.weight_decay : 0);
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

device::Update update_of(const Rule& rule, const Trainable& weights, double clip, double lr) {
  return {weights.master, weights.gradient, weights.copy, weights.squared_norm, clip, lr * rule.lr, rule.decay};
}

}  // namespace

// The decay is divided by the factor, so that the shrinkage per step does not depend on it. A factor of zero freezes.
Rule rule_for(const OptimizerSettings& settings, const Parameter& parameter) {
  const Kind kind = settings.kind_for(parameter);
  const double factor = kind == Kind::Muon  ? muon_scale(parameter, settings.muon_scale)
                        : kind == Kind::Sgd ? parameter.factors.sgd
                                            : parameter.factors.adam;
  const double given = settings.freezes(parameter) ? 0 : settings.tensors.lr_mult(parameter.shape.name);
  Rule rule{kind, parameter.lr_factor * factor * given};
  if (factor > 0) rule.decay = weight_decay_of(parameter, settings) / factor;
  if (kind == Kind::AdamW) {
    rule.lr *= settings.adamw_ratio;
    rule.eps = std::max<double>(settings.eps * parameter.factors.eps, std::numeric_limits<float>::min());
  }
  return rule;
}

void take_step(device::Stream& stream, const OptimizerSettings& settings, const Rule& rule, const Trainable& weights,
               double lr, int64_t update) {
  device::Update common = update_of(rule, weights, settings.clip, lr);
  if (rule.kind == Kind::AdamW) {
    stream.adamw({common, weights.states[0], weights.states[1], settings.beta1, settings.beta2, rule.eps, update});
  } else if (rule.kind == Kind::Sgd) {
    const Tensor velocity = settings.momentum > 0 ? weights.states[0] : Tensor{};
    stream.sgd({common, velocity, settings.momentum, update == 1 ? 0 : settings.dampening, settings.nesterov});
  } else {
    common.weight = weights.states[0];
    common.copy = {};
    stream.momentum({common, settings.momentum, settings.nesterov});
  }
}

// w -= lr s (O + decay / s w) is a plain step of SGD, on what is no longer a gradient to be clipped.
void finish_muon_step(device::Stream& stream, const Rule& rule, const Trainable& weights, double lr) {
  stream.sgd({update_of(rule, weights, 0, lr)});
}

}  // namespace cinch::optim
