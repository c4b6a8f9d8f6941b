#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>

#include "core/parameter.h"
#include "core/settings.h"

namespace cinch::optim {

// What the settings say of single tensors, by shell patterns of their names.
struct TensorRules {
  std::map<std::string, double> lr_mults, weight_decays;  // The longest pattern that matches counts.
  Keys freeze;                                            // The last counts, and one that starts with ! thaws.

  static TensorRules read(Settings& settings);
  // Refuses a pattern that matches nothing, two that tie for a tensor, and a model with nothing left to train.
  void check(const Settings& settings, std::span<const TensorShape> tensors) const;

  bool empty() const { return lr_mults.empty() && weight_decays.empty() && freeze.empty(); }
  bool freezes(const std::string& tensor) const;
  double lr_mult(const std::string& tensor) const;
  std::optional<double> weight_decay(const std::string& tensor) const;
};

}  // namespace cinch::optim
