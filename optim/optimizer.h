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
  // Those, and the master weights if the model computes in another type.
  int64_t f32_copies(device::DType dtype) const {
    return std::ssize(state_names()) + (dtype == device::DType::F32 ? 0 : 1);
  }
};

// A part of a parameter that this rank updates.
struct Trainable {
  const Parameter* parameter = nullptr;
  Box box;
  device::Tensor weight;  // As the model computes with it.
  device::Tensor gradient;
  int64_t values = 0;    // From its start to the end of its padding, which is zero and so stays zero.
  bool is_copy = false;  // Another rank takes the same step on it, and is the one that counts and saves it.
};

// Local arithmetic on the parts that it is given. The caller sums the norm over the ranks.
class Optimizer {
 public:
  Optimizer(const OptimizerSettings& settings, std::vector<Trainable> parts, device::DType dtype,
            device::Backend& backend);

  const std::vector<Trainable>& parts() const { return parts_; }
  // State number `index` of state_names(), shaped like the part.
  device::Tensor state(size_t part, size_t index) const;
  // The f32 weights: the part's own, or the master that they are rounded from.
  device::Tensor master(size_t part) const;
  // Rounds the masters into the parts' weights, after they were loaded.
  void refresh_weights();

  // Returns [1, 1], on the device: the sum of the squares of the parts' gradients, but for copies.
  device::Tensor measure_gradient();
  // Once that tensor holds the whole model's sum: clips and updates, unless it is not finite. `update` counts from 1.
  void step(double rate, int64_t update);

 private:
  // Parts that are neighbours in the flat buffers and have one rate and decay, and so take one op.
  struct Run {
    size_t first = 0;  // A part.
    int64_t values = 0;
  };

  OptimizerSettings settings_;
  std::vector<Trainable> parts_;
  device::Stream& stream_;
  std::vector<Run> runs_;
  std::vector<int64_t> offsets_;  // Of each part within a state, in bytes.
  int64_t state_bytes_ = 0;
  device::Memory states_;
  device::Memory squared_norm_;
  bool has_masters_;
};

}  // namespace cinch::optim
