#pragma once

#include <initializer_list>

#include "model/residual/design.h"

// What the designs are made of.
namespace cinch::model {

// boost * weight * x / rms(x), of x less its mean if `centered`.
struct Norm {
  Activation norm_weight;
  double eps = 0;
  double boost = 1;
  bool centered = false;
};

// `prefix` is the sublayer's.
inline Parameter post_norm_weight(const std::string& prefix, int64_t width) {
  return Scaling::norm_weight(prefix + "post_norm.weight", width, Role::PostNormWeight);
}

Norm norm_with(Unit& unit, const Parameter& norm_weight, double eps);
// For add_norm() of a stream.
Norm stream_norm(Unit& unit, const Parameter& norm_weight, double eps);
// x = norm(x)
void add_norm(Unit& unit, const Norm& norm, const Activation& x);

// Returns branch(norm(x)), or under `norm_after` norm(branch(x)), summed over the tensor group and not yet times
// residual_mult. Backward takes the result's gradient, and adds to that of x if it is a slice, or else writes it.
Activation add_normed_branch(Unit& unit, const Sublayer& sublayer, const Norm& norm, const Activation& x);
// Likewise branch(x).
Activation add_bare_branch(Unit& unit, const Sublayer& sublayer, const Activation& x);

// x += scale * y, as part of a norm of x if one follows.
void add_update(Unit& unit, const Activation& x, const Activation& y, double scale);
// to = from, where only `from` has a gradient that others add to.
void add_copy(Unit& unit, const Activation& to, const Activation& from);

// Multiplies the initial scale of the unit's matrices in these roles, unless `stds` gives it.
void scale_init(Unit& unit, const Scaling& scaling, std::initializer_list<Role> roles, double factor);

// x = norm(x), on as many of the stream's first coordinates as the norm weight has.
void finish_stream(Unit& unit, const ModelSettings& model, const Parameter& norm_weight);

}  // namespace cinch::model
