#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "core/parameter.h"
#include "core/settings.h"

namespace cinch::model {

struct ModelSettings;
struct Sizing;

enum class BranchType { Attention, Mlp };

// Where a tensor is: in a branch of M hidden channels on D coordinates. Outside the branches only the width counts.
struct BranchShape {
  BranchType type = BranchType::Mlp;
  double width = 0;
  double channels = 0;
};

// One type of branch, over the whole model.
struct BranchTotals {
  double channels = 0;  // K, the sum of all layers' M. Zero if the model has no such branch.
  double beta = 1;
};

// The shape at which all factors are 1.
struct BaseShape {
  double width = 0;
  double layers = 0;
  std::array<double, 2> channels{};  // M, by BranchType.
};

// The parametrization: multipliers, initial values and learning rates, by role and shape.
struct Scaling {
  enum class Kind { Standard, Mup, Sliding, Critical, DepthMup, CompleteP };

  Kind kind = Kind::Standard;
  double init_std = 0;    // Under `critical`, the embedding's alone. Unused under `sliding`.
  double truncate = 0;    // In standard deviations; zero for none.
  double width_mult = 1;  // Divides the logits.
  double embedding_mult = 1;
  double residual_mult = 1;
  double attention_mult = 1;  // On the scores.
  int64_t reference_width = 0;
  int64_t layers = 0;
  std::array<BranchTotals, 2> branches;  // By BranchType, under every kind.
  std::map<std::string, double> stds;    // By tensor name. They override every rule.

  std::optional<BaseShape> base;   // Depth-muP and CompleteP need one, and `sliding` may have one.
  bool heads_share_norms = false;  // The weights of a q/k norm are those of one head.

  // Sliding.
  int64_t group = 1;                                  // The MLP channels that start correlated.
  std::map<std::string, double> std_mults, lr_mults;  // The user's constants, by the name of a group of tensors.

  // Critical.
  double weight_variance = 0;                  // C_W
  double bias_variance = 0;                    // C_b
  std::map<std::string, Factors> equivalence;  // By tensor name. Empty for one learning rate.

  static Keys keys();
  // For a model whose other settings are read.
  static Scaling read(Settings& settings, const ModelSettings& model, const Sizing& sizing);

  const BranchTotals& totals(BranchType type) const { return branches.at(static_cast<size_t>(type)); }
  bool is_depth_mup() const { return kind == Kind::DepthMup || kind == Kind::CompleteP; }  // At either exponent.
  double score_scale(int64_t head_size) const;
  // An [out, in] matrix.
  Parameter matrix(std::string name, int64_t out, int64_t in, Role role, const BranchShape& branch = {}) const;
  // A norm weight or a bias.
  Parameter vector(std::string name, int64_t size, Role role, const BranchShape& branch = {}) const;
  // A norm weight that only some residual design has, and that no kind scales.
  static Parameter norm_weight(std::string name, int64_t width, Role role);
};

// Of each initial value about zero. A constant counts as none.
double variance_of(const Parameter& parameter);

}  // namespace cinch::model
