#pragma once

#include <cmath>

#include "device/stream.h"

// The scalars of an optimizer step, worked out once in f64 for every back end.
namespace cinch::device {

// Keeps the clipping factor finite for a zero gradient.
inline constexpr float kClipEpsilon = 1e-6F;

struct AdamWFactors {
  explicit AdamWFactors(const AdamW& op)
      : keep(static_cast<float>(1 - op.update.lr * op.update.decay)),
        blend1(static_cast<float>(1 - op.beta1)),
        blend2(static_cast<float>(1 - op.beta2)),
        step_size(static_cast<float>(op.update.lr / (1 - std::pow(op.beta1, op.step)))),
        unbias(static_cast<float>(1 / std::sqrt(1 - std::pow(op.beta2, op.step)))),
        eps(static_cast<float>(op.eps)) {}

  float keep, blend1, blend2, step_size, unbias, eps;
};

struct SgdFactors {
  explicit SgdFactors(const Sgd& op)
      : decay(static_cast<float>(op.update.decay)),
        lr(static_cast<float>(op.update.lr)),
        momentum(static_cast<float>(op.momentum)),
        undamped(static_cast<float>(1 - op.dampening)),
        nesterov(op.nesterov) {}

  float decay, lr, momentum, undamped;
  bool nesterov;
};

struct MomentumFactors {
  explicit MomentumFactors(const Momentum& op)
      : keep(static_cast<float>(op.beta)), blend(static_cast<float>(1 - op.beta)), nesterov(op.nesterov) {}

  float keep, blend;
  bool nesterov;
};

}  // namespace cinch::device
