#pragma once

#include <cmath>
#include <optional>
#include <span>

#include "model/scaling/critical_point.h"
#include "tools/analyze/criticality/stack.h"

namespace cinch::tools::criticality {

// As in Measurement, at initialization and to first order in one over the widths. NaN where there is no prediction.
struct Prediction {
  double variance = NAN;
  double least = NAN, most = NAN;  // Its bounds, which differ once a branch depends on the data.
  // Bounds on the variance over the embedding's, within the embedding's coordinates: the others start as zeros.
  double least_growth = NAN, most_growth = NAN;
  double added = NAN;
  double parallel = NAN, perpendicular = NAN, product = NAN;
  double fluctuation = NAN;  // Without the part of attention and experts.
};

// What attention and experts add depends on the data. `added` holds it, row by row, if it has been measured.
std::vector<Prediction> predict(const Stack& stack, std::span<const double> added = {});

// Of a plain MLP's layers, with the embedding first.
std::vector<Prediction> predict_plain(const Stack& stack);

// What the theory recommends for a plain MLP. NaN where it says nothing.
struct PlainAdvice {
  std::optional<model::CriticalPoint> critical;  // At the model's skip.
  double nu = NAN;                               // Likewise.
  double best_ratio = NAN;                       // r*, to compare with the sum of one over the widths.
  double best_skip = NAN;                        // The gamma that makes that sum the best, or zero if it is below.
};
PlainAdvice advise(const Stack& stack);

// c: a branch's part of the diffusion rate, which is beta^2 alpha under the sliding rules. NaN behind a norm.
double diffusion_rate(const Stack& stack, const Row& row);

// The variance that the tensor of this role gives an output whose inputs have a mean square of 1. Zero if it is absent.
double gain_of(const Row& row, Role role);

}  // namespace cinch::tools::criticality
