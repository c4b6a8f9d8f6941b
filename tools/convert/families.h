#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/settings.h"

// The architectures of `transformers` that cinch computes, as a table that import and export both go by.
namespace cinch::tools::convert {

// Which layers have the sliding window. Where it depends on the layer, `layer_types` may list them instead.
enum class Windows { None, AllLayers, FromMaxWindowLayers, LayersWithoutRope, AllButEveryFourth };

// Two names for one thing.
struct Alias {
  std::string ours;
  std::string theirs;
};

struct Family {
  std::string model_type;
  std::string class_name;
  // Keys of `model` that the family fixes, with their values.
  std::map<std::string, std::string> always{};
  // The keys of config.json that it heeds beyond a Llama's sizes, and its defaults for those and the sizes. An empty
  // default is a null.
  std::map<std::string, std::string> defaults{};
  Windows windows = Windows::None;
  bool has_rope_by_layer_type = false;
  std::vector<Alias> tensors{};  // Parts of their names.

  bool has(const std::string& key) const { return defaults.contains(key); }
  // Its own, and Llama's for the keys that every family heeds.
  std::map<std::string, std::string> all_defaults() const;
  double default_theta() const { return std::stod(all_defaults().at("rope_theta")); }
  bool has_layer_types() const { return windows != Windows::None && windows != Windows::AllLayers; }
  bool has_experts() const { return has("num_experts_per_tok"); }
  // The one that is usual for it first.
  Keys experts_keys() const;
  std::string inner_key() const { return has("moe_intermediate_size") ? "moe_intermediate_size" : "intermediate_size"; }
  std::string our_name(std::string tensor) const;
  std::string their_name(std::string tensor) const;
};

// In the order in which an export tries them.
std::span<const Family> families();
// The type of any other model, which comes with its modelling files.
const Family& own_family();

}  // namespace cinch::tools::convert
