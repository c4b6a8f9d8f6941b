#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/parameter.h"
#include "core/settings.h"
#include "device/backend.h"

namespace cinch::optim {

struct OptimizerSettings {
  enum class Kind { AdamW, Sgd };

  Kind kind = Kind::AdamW;
  double beta1 = 0, beta2 = 0, eps = 0;
  double momentum = 0, dampening = 0;
  bool nesterov = false;
  double weight_decay = 0;
  bool decay_norms = false;
  double clip = 0;  // Zero for none.

  static Keys keys();
  static OptimizerSettings read(Settings& settings);

  // The tensors kept beside each weight, by the names that checkpoints use.
  std::vector<std::string> state_names() const;
};

// A packed part of a parameter that this rank updates.
struct Trainable {
  const Parameter* parameter = nullptr;
  Box box;
  device::Tensor weight;
  device::Tensor gradient;
};

// Local arithmetic on the parts that it is given. The caller sums the norm over the ranks.
class Optimizer {
 public:
  Optimizer(const OptimizerSettings& settings, std::vector<Trainable> parts, device::Backend& backend);

  const std::vector<Trainable>& parts() const { return parts_; }
  // State number `index` of state_names(), shaped like the part.
  device::Tensor state(size_t part, size_t index) const;

  // The sum of the squares of the parts' gradients. Waits for the device.
  double squared_gradient_norm();
  // Clips by the whole model's gradient norm and updates. `update` counts from 1.
  void step(double rate, double gradient_norm, int64_t update);

 private:
  OptimizerSettings settings_;
  std::vector<Trainable> parts_;
  device::Stream& stream_;
  std::vector<int64_t> offsets_;  // Of each part within a state, in bytes, and last the size of a state.
  device::Memory states_;
  device::Memory squares_;
};

}  // namespace cinch::optim
