#include "tools/convert/families.h"

#include <boost/algorithm/string/replace.hpp>

namespace cinch::tools::convert {
namespace {

// The defaults are those of each class in `transformers`.
std::vector<Family> family_table() {
  const std::vector<Alias> olmo_norms{{".self_attn.post_norm.", ".post_attention_layernorm."},
                                      {".mlp.post_norm.", ".post_feedforward_layernorm."}};
  // clang-format off
  return {
      {.model_type = "llama", .class_name = "Llama",
       .defaults = {{"head_dim", ""}, {"attention_bias", "false"}, {"mlp_bias", "false"}}},
      {.model_type = "mistral", .class_name = "Mistral",
       .defaults = {{"head_dim", ""}, {"num_key_value_heads", "8"}, {"max_position_embeddings", "131072"},
                    {"sliding_window", "4096"}},
       .windows = Windows::AllLayers},
      {.model_type = "mixtral", .class_name = "Mixtral",
       .defaults = {{"head_dim", ""}, {"num_key_value_heads", "8"}, {"max_position_embeddings", "131072"},
                    {"rms_norm_eps", "1e-5"}, {"rope_theta", "1e6"}, {"sliding_window", ""},
                    {"num_local_experts", "8"}, {"num_experts_per_tok", "2"}},
       .windows = Windows::AllLayers,
       .tensors = {{".mlp.", ".block_sparse_moe."}, {".gate_proj.", ".w1."}, {".down_proj.", ".w2."},
                   {".up_proj.", ".w3."}}},
      {.model_type = "qwen2", .class_name = "Qwen2",
       .always = {{"attention_bias", "qkv"}},
       .defaults = {{"num_key_value_heads", "32"}, {"max_position_embeddings", "32768"},
                    {"use_sliding_window", "false"}, {"sliding_window", "4096"}, {"max_window_layers", "28"}},
       .windows = Windows::FromMaxWindowLayers},
      {.model_type = "qwen3", .class_name = "Qwen3",
       .always = {{"qk_norm", "head"}},
       .defaults = {{"head_dim", "128"}, {"num_key_value_heads", "32"}, {"max_position_embeddings", "32768"},
                    {"attention_bias", "false"}, {"use_sliding_window", "false"}, {"sliding_window", "4096"},
                    {"max_window_layers", "28"}},
       .windows = Windows::FromMaxWindowLayers},
      {.model_type = "qwen3_moe", .class_name = "Qwen3Moe",
       .always = {{"qk_norm", "head"}},
       .defaults = {{"head_dim", ""}, {"num_key_value_heads", "4"}, {"max_position_embeddings", "32768"},
                    {"attention_bias", "false"}, {"use_sliding_window", "false"}, {"sliding_window", "4096"},
                    {"num_experts", "128"}, {"num_experts_per_tok", "8"}, {"moe_intermediate_size", "768"},
                    {"norm_topk_prob", "false"}},
       .windows = Windows::AllLayers},
      {.model_type = "smollm3", .class_name = "SmolLM3",
       .defaults = {{"num_key_value_heads", "4"}, {"max_position_embeddings", "32768"}, {"rope_theta", "2e6"},
                    {"tie_word_embeddings", "true"}, {"attention_bias", "false"}, {"mlp_bias", "false"},
                    {"use_sliding_window", "false"}, {"sliding_window", ""}, {"no_rope_layer_interval", "4"}},
       .windows = Windows::LayersWithoutRope},
      {.model_type = "olmo2", .class_name = "Olmo2",
       .always = {{"qk_norm", "projection"}, {"norm_position", "after"}},
       .defaults = {{"rms_norm_eps", "1e-5"}, {"attention_bias", "false"}},
       .tensors = olmo_norms},
      {.model_type = "olmo3", .class_name = "Olmo3",
       .always = {{"qk_norm", "projection"}, {"norm_position", "after"}},
       .defaults = {{"rms_norm_eps", "1e-5"}, {"rope_theta", "5e5"}, {"attention_bias", "false"},
                    {"sliding_window", "4096"}},
       .windows = Windows::AllButEveryFourth, .has_rope_by_layer_type = true, .tensors = olmo_norms},
      {.model_type = "olmoe", .class_name = "Olmoe",
       .always = {{"qk_norm", "projection"}},
       .defaults = {{"max_position_embeddings", "4096"}, {"rms_norm_eps", "1e-5"}, {"attention_bias", "false"},
                    {"num_experts", "64"}, {"num_experts_per_tok", "8"}, {"norm_topk_prob", "false"}}},
      {.model_type = "granite", .class_name = "Granite",
       .defaults = {{"attention_bias", "false"}, {"mlp_bias", "false"}, {"embedding_multiplier", "1"},
                    {"residual_multiplier", "1"}, {"attention_multiplier", "1"}, {"logits_scaling", "1"}}}};
  // clang-format on
}

}  // namespace

std::span<const Family> families() {
  static const std::vector<Family> table = family_table();
  return table;
}

const Family& own_family() {
  // Saving one of ours again, transformers 4 leaves tie_word_embeddings out if it is true.
  static const Family own{
      .model_type = "cinch",
      .class_name = "Cinch",
      .defaults = {{"rms_norm_eps", "1e-5"}, {"max_position_embeddings", "1024"}, {"tie_word_embeddings", "true"}}};
  return own;
}

std::map<std::string, std::string> Family::all_defaults() const {
  std::map<std::string, std::string> all = defaults;
  all.insert({{"rms_norm_eps", "1e-6"},
              {"rope_theta", "1e4"},
              {"max_position_embeddings", "2048"},
              {"tie_word_embeddings", "false"}});
  return all;
}

Keys Family::experts_keys() const {
  return has("num_experts") ? Keys{"num_experts", "num_local_experts"} : Keys{"num_local_experts", "num_experts"};
}

std::string Family::our_name(std::string tensor) const {
  for (const Alias& alias : tensors) boost::replace_first(tensor, alias.theirs, alias.ours);
  return tensor;
}

std::string Family::their_name(std::string tensor) const {
  for (const Alias& alias : tensors) boost::replace_first(tensor, alias.ours, alias.theirs);
  return tensor;
}

}  // namespace cinch::tools::convert
