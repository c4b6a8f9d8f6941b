#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/transformed.h"
#include "model/settings.h"

namespace cinch::tools::grow {

// The sizes and options of one layer. Without attention, those of the heads are zero.
struct Layer {
  int64_t width = 0;
  int64_t units = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t window = 0;
  model::Rope rope;

  // The query heads that share keys and values, and so cannot be parted.
  int64_t group() const { return kv_heads == 0 ? 1 : heads / kv_heads; }
};

struct ModelSizes {
  int64_t width = 0;  // model.width
  std::vector<Layer> layers;

  std::vector<int64_t> sizes(int64_t Layer::*which) const { return transformed(layers, which); }
};

// A model without its values.
class Architecture {
 public:
  explicit Architecture(SettingsNode tree);

  const model::ModelSettings& model() const { return model_; }
  const std::map<std::string, Parameter>& parameters() const { return parameters_; }
  Box whole(const std::string& tensor) const { return parameters_.at(tensor).shape.whole(); }
  // The weight of the norm ahead of the tensor's branch. Empty if there is none.
  const std::string& norm_of(const std::string& tensor) const { return norms_.at(tensor); }
  ModelSizes shape() const;
  int64_t parameter_count() const;
  // The overrides that lead from the first architecture to this one.
  const std::vector<std::string>& overrides() const { return overrides_; }

  // The same parametrization at another shape. One that the settings cannot hold is an InputError that starts with
  // `cause`.
  Architecture reshaped(const ModelSizes& shape, const std::string& cause) const;

 private:
  SettingsNode tree_;
  model::ModelSettings model_;
  std::map<std::string, Parameter> parameters_;
  std::map<std::string, std::string> norms_;
  std::vector<std::string> overrides_;
};

// The name of the same tensor in another layer.
std::string in_layer(const Parameter& parameter, int64_t layer);

}  // namespace cinch::tools::grow
