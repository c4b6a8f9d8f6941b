#pragma once

#include <map>
#include <string>
#include <vector>

#include "tools/checkpoint/rewrite.h"
#include "tools/grow/architecture.h"

namespace cinch::tools::grow {

// A model, and a way to read any box of it.
struct SourceModel {
  const Architecture& architecture;
  ReadBox read;
};

// Factors on the weights, on the first moment or momentum, and on Adam's second moment.
struct Scales {
  double weights = 1;
  double mean = 1;
  double variance = 1;

  // For a value that is replaced by so many copies, each `factor` times as large, in a way that keeps the function.
  // Their gradients, times that factor, add up to its own.
  static Scales of_copies(int64_t copies, double factor) {
    const double gradient = 1 / (static_cast<double>(copies) * factor);
    return {factor, gradient, gradient * gradient};
  }
};

// One term of a box of a new tensor.
struct Mapping {
  Box to;
  std::string source;
  // Where `to` is a multiple of this, each row or column repeats in place. If it is empty, the term is new: it has the
  // tensor's initial weights, a zero first moment, and the mean of the second moment of `source`.
  Box from;
  Scales scales;
  // If it is named, each column's weights are multiplied by its entry g of this vector, and the moments by 1 / g and
  // 1 / g^2. Where `inverted`, g stands for its reciprocal.
  std::string norm_weight;
  bool inverted = false;
  // Of the noise on the weights, or zero for none. Repeated columns get it with opposite signs, as do two mappings of
  // one source that have opposite signs here.
  int noise_sign = 0;
};

// What an operation makes of a model. Each new tensor is the sum of its mappings.
struct Growth {
  Architecture architecture;
  std::map<std::string, std::vector<Mapping>> mappings;
};

// The grown model, computed as it is read. It holds little more than the box that is asked for. `noise` is the standard
// deviation of the normal noise on a tensor's weights, over their RMS.
SourceModel remapped(SourceModel before, Growth growth, uint64_t seed, double noise);

}  // namespace cinch::tools::grow
