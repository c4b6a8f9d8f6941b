#pragma once

#include <cstdint>
#include <string>

#include "core/settings.h"
#include "model/settings.h"
#include "model/sizing.h"

namespace cinch::tools {

struct Shape {
  int64_t layers = 0;
  int64_t width = 0;
  int64_t inner = 0;  // Of the MLP or of an expert, at that width.
  int64_t head_size = 0;
  Keys overrides;  // That give the model this shape.
};

// Reads the `model` section alone.
model::ModelSettings read_model(const SettingsNode& tree);

// How a configuration's heads and inner size follow its width, so that it can be given another.
class Proportions {
 public:
  explicit Proportions(const SettingsNode& tree);

  int64_t layers() const { return model_.layers(); }
  int64_t width() const { return model_.width; }
  int64_t width_multiple() const { return sizing_.width_multiple(0); }
  int64_t usual_quantum() const;

  Shape at(int64_t layers, int64_t width) const;
  // As Pre-LN at constant width.
  double parameters(const Shape& shape, bool backbone_only) const;

 private:
  // The inner size for a width: a fraction of it, rounded up to `multiple`, or without one to the nearest whole number.
  struct InnerRule {
    std::string key;  // Empty where model.mlp_ratio or the recipe gives it.
    double numerator = 0;
    double denominator = 1;
    double multiple = 0;

    int64_t at(int64_t width) const;
  };

  InnerRule inner_rule() const;
  int64_t count_layer(const Shape& shape) const;
  int64_t count_attention_vectors(const model::Sizing::Heads& heads, int64_t width) const;

  model::ModelSettings model_;
  model::Sizing sizing_;
  InnerRule inner_;
};

}  // namespace cinch::tools
