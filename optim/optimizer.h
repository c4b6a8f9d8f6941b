#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/parameter.h"
#include "core/settings.h"
#include "device/stream.h"
#include "optim/tensor_rules.h"

namespace cinch::optim {

struct OptimizerSettings {
  enum class Kind { AdamW, Sgd, Muon };
  enum class MuonScale { Original, MatchRmsAdamW, Sliding };

  Kind kind = Kind::AdamW;
  double beta1 = 0, beta2 = 0, eps = 0;
  double momentum = 0, dampening = 0;
  bool nesterov = false;
  MuonScale muon_scale = MuonScale::Original;
  double adamw_ratio = 1;  // Under Muon: the learning rate of the tensors that AdamW updates, over the schedule's.
  double weight_decay = 0;
  bool decay_norms = false;
  double clip = 0;  // Zero for none.
  TensorRules tensors;

  static Keys keys();
  // The optimizers beside AdamW for which the parametrization has factors. They decide some defaults.
  struct HasFactors {
    bool sgd = false;
    bool muon = false;
  };
  static OptimizerSettings read(Settings& settings, HasFactors has_factors);

  // Muon leaves all but the hidden matrices to AdamW.
  Kind kind_for(const Parameter& parameter) const {
    return kind == Kind::Muon && parameter.hidden_matrices == 0 ? Kind::AdamW : kind;
  }
  bool freezes(const Parameter& parameter) const { return tensors.freezes(parameter.shape.name); }
  // The tensors kept beside a parameter's weights, unless it is frozen, by the names that checkpoints use.
  std::vector<std::string> state_names(const Parameter& parameter) const;
  // Those of all parameters together.
  std::vector<std::string> state_names() const;
  bool keeps(const std::string& state, const Parameter& parameter) const;
  // A parameter's states, and its master weights if the model computes in another type.
  int64_t f32_copies(device::DType dtype, const Parameter& parameter = {}) const {
    return std::ssize(state_names(parameter)) + (dtype == device::DType::F32 ? 0 : 1);
  }
};

// How a parameter takes its step.
struct Rule {
  OptimizerSettings::Kind kind{};
  double lr = 0;  // Over the schedule's.
  double decay = 0;
  double eps = 0;

  bool operator==(const Rule&) const = default;
};

Rule rule_for(const OptimizerSettings& settings, const Parameter& parameter);

// Weights under one rule, as packed tensors of one shape. Zeros with a zero gradient stay zero, so padding may be among
// them.
struct Trainable {
  device::Tensor master;  // f32
  device::Tensor gradient;
  device::Tensor copy;                     // If not empty, it receives the new weights, rounded.
  device::Tensor squared_norm;             // [1, 1], of the whole model's gradient.
  std::span<const device::Tensor> states;  // As state_names().
};

// Clips and updates, unless the norm is not finite. `update` counts from 1. Under Muon's rule it only leaves the
// direction in the place of the gradient.
void take_step(device::Stream& stream, const OptimizerSettings& settings, const Rule& rule, const Trainable& weights,
               double lr, int64_t update);
// The rest of Muon's step, once each whole matrix of directions has been through Stream::orthogonalize.
void finish_muon_step(device::Stream& stream, const Rule& rule, const Trainable& weights, double lr);

}  // namespace cinch::optim
