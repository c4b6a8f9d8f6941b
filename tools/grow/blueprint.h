#pragma once

#include <map>
#include <string>
#include <vector>

#include "model/settings.h"

namespace cinch::tools::grow {

// The sizes of one layer. Without attention, those of the heads are zero.
struct Layer {
  int64_t width = 0;
  int64_t units = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;

  // The query heads that share keys and values, and so cannot be parted.
  int64_t group() const { return kv_heads == 0 ? 1 : heads / kv_heads; }
};

struct Shape {
  int64_t width = 0;  // model.width
  std::vector<Layer> layers;

  std::vector<int64_t> sizes(int64_t Layer::*which) const;
};

// A model without its values.
class Blueprint {
 public:
  explicit Blueprint(SettingsNode tree);

  const model::ModelSettings& model() const { return model_; }
  const std::map<std::string, Parameter>& parameters() const { return parameters_; }
  Box whole(const std::string& tensor) const { return parameters_.at(tensor).shape.whole(); }
  Shape shape() const;
  // The overrides that lead from the first blueprint to this one.
  const std::vector<std::string>& overrides() const { return overrides_; }

  // The same parametrization at another shape. One that the settings cannot hold is an InputError.
  Blueprint reshaped(const Shape& shape) const;

 private:
  SettingsNode tree_;
  model::ModelSettings model_;
  std::map<std::string, Parameter> parameters_;
  std::vector<std::string> overrides_;
};

// A tensor's name, taken apart.
struct Place {
  int64_t layer = -1;  // Negative outside the layers.
  std::string rest;    // Such as "mlp.up_proj.weight".

  static Place of(const std::string& name);
  std::string in_layer(int64_t other) const;
};

}  // namespace cinch::tools::grow
