#include "model/scaling/depth_mup.h"

#include <cmath>

#include "model/scaling/base_shape.h"
#include "model/settings.h"

namespace cinch::model {
namespace {

double relative_depth(const Scaling& scaling) { return static_cast<double>(scaling.layers) / scaling.base->layers; }

// The depth to the power of minus alpha. The user's constant is not part of it.
double branch_multiplier(const Scaling& scaling) {
  const double depth = relative_depth(scaling);
  return 1 / (scaling.kind == Scaling::Kind::CompleteP ? depth : std::sqrt(depth));
}

// Both are relative to the base. Adam's step has the size of the learning rate, and SGD's that of the gradient too.
Factors factors_for(double step, double gradient) { return {.adam = step, .sgd = step / gradient, .eps = gradient}; }

// An entry's gradient is a share of its branch's, which is split over the stream's coordinates or over the channels.
double shares_of(const Scaling& scaling, Role role, double width, double channels) {
  if (role == Role::NormWeight || is_branch_output(role) || is_output_bias(role)) return width;
  const bool weighs_all = role == Role::Router || (is_qk_norm_weight(role) && scaling.heads_share_norms);
  return weighs_all ? 1 : channels;
}

}  // namespace

void read_depth_mup(Settings& settings, const ModelSettings& model, const Sizing& sizing, Scaling& scaling) {
  require_plain_sums(settings, model, scaling.kind == Scaling::Kind::CompleteP ? "completep" : "depth_mup");
  scaling.init_std = settings.real("model.scaling.init_std", kPositive, 0.02);
  scaling.base = read_base(settings, model, sizing, FixedSizes::InProportion);
  scaling.width_mult = static_cast<double>(model.width) / scaling.base->width;
  scaling.residual_mult = branch_multiplier(scaling);
}

void apply_depth_mup(const Scaling& scaling, const BranchShape& branch, Parameter& parameter) {
  const BaseShape& base = *scaling.base;
  const Role role = parameter.role;
  if (branch.width == 0) {
    // Outside the branches, a tensor's last axis lies along the stream.
    const double width = static_cast<double>(parameter.shape.dims.back()) / base.width;
    parameter.factors = factors_for(role == Role::Expansion ? 1 / width : 1, 1 / width);
    return;
  }
  const double width = branch.width / base.width;
  const double channels = branch.channels / base.channels.at(static_cast<size_t>(branch.type));
  const double fan_in = parameter.shape.dims.size() == 1 ? 1 : is_branch_output(role) ? channels : width;
  const double multiplier = branch_multiplier(scaling);
  parameter.init_scale /= std::sqrt(fan_in);
  // The weight decay makes up for the factors alone, and so for the width but not for the depth.
  parameter.lr_factor = 1 / (relative_depth(scaling) * multiplier);
  parameter.factors = factors_for(1 / fan_in, multiplier / shares_of(scaling, role, width, channels));
}

}  // namespace cinch::model
