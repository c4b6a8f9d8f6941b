#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/settings.h"

namespace cinch::model {

// A layer's rotary position embedding. The scaled kinds slow some frequencies down by `factor`, for a longer context.
struct Rope {
  enum class Kind { Plain, None, Linear, Llama3, Yarn };

  Kind kind = Kind::Plain;
  double theta = 0;
  double factor = 1;
  int64_t original_length = 0;                       // Llama 3 and YaRN: the context before scaling.
  double low_freq_factor = 0, high_freq_factor = 0;  // Llama 3
  double beta_fast = 0, beta_slow = 0;               // YaRN, as are the rest.
  double attention_factor = 1;                       // Multiplies the cosines and sines.
  bool truncate = true;

  static Keys keys();
  static std::vector<Rope> read(Settings& settings, int64_t layers);

  const char* kind_name() const;
  // The kind and the constants that it uses, but for theta.
  std::string description() const;
  // For each pair of a head's coordinates, in radians per token.
  std::vector<double> frequencies(int64_t head_size) const;

  bool operator==(const Rope&) const = default;
};

}  // namespace cinch::model
