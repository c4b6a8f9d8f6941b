#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/settings.h"
#include "model/rope.h"
#include "model/scaling/scaling.h"

namespace cinch::model {

// What a layer that is wider than the one before finds in its new coordinates.
enum class Expand { Carry, Zero, Project, ProjectAll };

// A layer is attention and an MLP; an MLP alone; or z' = skip z + b + W act(z), from the width before to its own.
enum class Kind { Transformer, ResidualMlp, PlainMlp };

// An RMSNorm of the queries and of the keys, before RoPE: of each head, or of all heads together.
enum class QkNorm { None, Head, Projection };

enum class AttentionBias { None, Qkv, Qkvo };

struct ModelSettings {
  Kind kind = Kind::Transformer;
  int64_t vocab = 0;
  int64_t width = 0;  // The reference width: of the embedding, the head and the parameter budget.
  // One of each per layer.
  std::vector<int64_t> widths;
  std::vector<int64_t> inners;  // The inner size of the MLP, or of each expert. Of a plain layer, the width before it.
  std::vector<int64_t> heads, kv_heads, head_sizes;  // Zeros without attention.
  bool fixes_attention = false;                      // Its size is given, whatever the width.
  std::vector<int64_t> windows;                      // The keys that a query sees, its own included. Zero for all.
  std::vector<Rope> ropes;
  QkNorm qk_norm = QkNorm::None;
  AttentionBias attention_bias = AttentionBias::None;
  std::string activation = "swiglu";
  bool bias = false;
  bool norm = true;         // Of each branch:
  bool norm_after = false;  // of its output, rather than its input.
  bool final_norm = true;
  double skip = 0;
  int64_t experts = 0;  // Zero for a dense model.
  int64_t top_k = 0;
  int64_t shared_experts = 0;
  bool normalizes_top_k = true;
  std::optional<double> bias_rate;  // With one, the router has a bias that balances the loads.
  double aux_weight = 0;
  // The router loss counts the experts' loads in each sequence, or over a micro-batch, or over those of all replicas.
  bool balance_over_micro_batch = false;
  bool balance_over_replicas = false;  // Only with that.
  Expand expand = Expand::Carry;
  std::string residual;           // The design's name.
  int64_t block = 1;              // AttnRes: the sublayers that add to one source.
  bool sums_before_norm = false;  // HC: how the streams end.
  double norm_eps = 0;
  double z_loss = 0;
  bool tie_embeddings = false;
  Scaling scaling;
  std::filesystem::path init_from;
  std::shared_ptr<const std::set<std::string>> frozen;  // From frozen_weights(), or null.

  static Keys keys();
  static ModelSettings read(Settings& settings);

  int64_t layers() const { return std::ssize(widths); }
  bool has_attention() const { return kind == Kind::Transformer; }
  bool is_gated() const { return activation == "swiglu"; }
  // How many MLPs of its inner size a layer has.
  int64_t mlps() const { return experts > 0 ? experts + shared_experts : 1; }
  // What the head reads of the stream.
  int64_t head_width() const { return kind == Kind::PlainMlp ? widths.back() : width; }
  // M: the inner size, or the query heads times their size.
  int64_t channels(BranchType type, int64_t layer) const {
    return type == BranchType::Mlp ? inners[layer] : heads[layer] * head_sizes[layer];
  }
  BranchShape branch_shape(BranchType type, int64_t layer) const {
    return {type, static_cast<double>(widths[layer]), static_cast<double>(channels(type, layer))};
  }
};

// The prefix of the names of a layer's tensors, ending in a dot.
std::string layer_prefix(int64_t layer);

// For model.scaling.tuned_for: a number that stands for all sizes within the model, its activation and its design.
int64_t shape_digest(const ModelSettings& model);

}  // namespace cinch::model
