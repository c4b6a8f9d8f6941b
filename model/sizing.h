#pragma once

#include <string>
#include <vector>

#include "model/settings.h"

namespace cinch::model {

inline constexpr int64_t kMaxWidth = 1 << 17;
inline constexpr int64_t kMaxInner = 1 << 20;
inline constexpr int64_t kMaxLayers = 1024;

// A list that must hold one `noun` per layer.
std::vector<int64_t> read_per_layer(Settings& settings, const std::string& key, const char* noun, int64_t most,
                                    int64_t layers);

// An option's value in each layer, from a `pattern` that repeats.
template <typename Value>
std::vector<Value> by_layer(const Settings& settings, const std::string& key, int64_t layers,
                            const std::vector<Value>& pattern) {
  if (pattern.empty() || layers % std::ssize(pattern) != 0) {
    settings.refuse(
        key, "a list repeats over the layers, so its length must divide model.layers = " + std::to_string(layers));
  }
  std::vector<Value> values;
  while (std::ssize(values) < layers) values.insert(values.end(), pattern.begin(), pattern.end());
  return values;
}

// How a layer's heads and inner size follow from its width and the model's depth, where no list gives them.
struct Sizing {
  struct Heads {
    int64_t queries = 0, keys = 0, size = 0;
  };

  bool attends = false;
  std::vector<int64_t> heads, kv_heads;  // One per layer, or empty if left out.
  int64_t kv_group = 1;                  // Query heads per key head, where kv_heads is left out.
  int64_t head_size = 0;                 // Zero for the width over the heads.
  std::vector<int64_t> head_sizes;       // Empty unless it is a list, whose first is then head_size.
  double attention_alpha = 0;            // Zero unless the recipe sets the heads.

  std::string inner_key;        // The setting that gives the inner sizes.
  std::vector<int64_t> inners;  // Empty unless it is a list.
  // Otherwise one is the width times `size` over `per_width`. The two stay apart so that ties are exact.
  double size = 0;
  double per_width = 1;
  bool over_depth = false;  // And over the number of layers.

  std::string listed_key;  // One of the settings that were given as lists, if any was.

  // For a model whose kind, reference width and experts are read.
  static Sizing read(Settings& settings, const ModelSettings& model, int64_t layers);

  // Before rounding. The second is the query heads times their size.
  double inner_at(double width, int64_t layers) const;
  double attention_at(double width, int64_t layers) const;
  Heads heads_at(int64_t layer, int64_t width, int64_t layers) const;
  double kv_ratio() const;

  bool fixes_attention() const { return head_size > 0 && !heads.empty(); }
  // A setting that keeps the matrices from growing with the square of the width, or nothing.
  std::string key_out_of_proportion() const;

  // What the width of a layer must be a multiple of, and why.
  int64_t width_multiple(int64_t layer) const;
  std::string head_rule(int64_t layer) const;

  // Fills in the model's sizes per layer, from its widths.
  void size_layers(const Settings& settings, ModelSettings& model) const;
};

}  // namespace cinch::model
