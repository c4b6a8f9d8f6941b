#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "core/parameter.h"
#include "core/settings.h"
#include "device/backend.h"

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

  static Keys keys();
  // `sliding` says whether the parameters come with factors for Muon.
  static OptimizerSettings read(Settings& settings, bool sliding);

  // Muon leaves all but the hidden matrices to AdamW.
  Kind kind_for(const Parameter& parameter) const {
    return kind == Kind::Muon && parameter.hidden_matrices == 0 ? Kind::AdamW : kind;
  }
  // The tensors kept beside a parameter's weights, by the names that checkpoints use.
  std::vector<std::string> state_names(const Parameter& parameter) const;
  // Those of all parameters together.
  std::vector<std::string> state_names() const;
  bool keeps(const std::string& state, const Parameter& parameter) const;
  // The most states that a parameter has, and the master weights if the model computes in another type.
  int64_t f32_copies(device::DType dtype) const {
    return std::ssize(state_names(Parameter{})) + (dtype == device::DType::F32 ? 0 : 1);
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
  // State number `index` of the state_names() of its parameter, shaped like the part.
  device::Tensor state(size_t part, size_t index) const;
  // The f32 weights: the part's own, or the master that they are rounded from.
  device::Tensor master(size_t part) const;
  // Rounds the masters into the parts' weights, after they were loaded.
  void refresh_weights();

  // Returns [1, 1], on the device: the sum of the squares of the parts' gradients, but for copies.
  device::Tensor measure_gradient();
  // Once that tensor holds the whole model's sum: clips and updates, unless it is not finite. `update` counts from 1.
  // Muon calls `orthogonalize` once, with its directions in the place of its parts' gradients. That must put each whole
  // matrix through Stream::orthogonalize, wherever its other parts are.
  void step(double lr, int64_t update, const std::function<void()>& orthogonalize = {});

 private:
  // Parts that are neighbours in the flat buffers and have one rule, and so take one op.
  struct Run {
    size_t first = 0;  // A part.
    int64_t values = 0;
    Rule rule;
  };
  // Of a part's copies: its master weights, if there are any, and then its states. In bytes.
  struct Place {
    int64_t offset = 0;
    int64_t step = 0;
  };

  // An f32 weight among bf16 ones. It is a run of its own, and gets its master's values by a copy.
  bool is_wide(size_t part) const { return has_masters_ && parts_[part].weight.dtype == device::DType::F32; }
  // Returns the bytes that they take.
  int64_t place_copies();
  device::Tensor copy_of(size_t part, size_t index) const;
  device::Tensor state_of(const Run& run, size_t index) const;
  device::Update update_of(const Run& run, double lr) const;

  OptimizerSettings settings_;
  std::vector<Trainable> parts_;
  device::Stream& stream_;
  std::vector<Run> runs_;
  std::vector<Place> places_;
  device::Memory states_;
  device::Memory squared_norm_;
  bool has_masters_;
};

}  // namespace cinch::optim
