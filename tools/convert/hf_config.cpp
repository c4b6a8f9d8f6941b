#include "tools/convert/hf_config.h"

#include <cmath>
#include <map>

#include "core/error.h"
#include "core/text.h"
#include "core/transformed.h"
#include "core/yaml.h"

namespace cinch::tools::convert {
namespace {

using std::to_string;

void check_function(ForeignConfig& config) {
  if (const std::string activation = config.text("hidden_act", "silu"); activation != "silu" && activation != "swish") {
    config.refuse("hidden_act", "only silu is imported");
  }
  config.require("partial_rotary_factor", "1", "cinch's RoPE covers the whole head");
  config.require("rope_interleaved", "false", "cinch's RoPE pairs the two halves of a head");
  config.require("decoder_sparse_step", "1", "cinch has experts in all layers or in none");
  for (const auto& [key, reason] :
       {std::pair{"mlp_only_layers", "cinch has experts in all layers or in none"},
        {"clip_qkv", "cinch does not clip queries, keys and values"},
        {"quantization_config", "import the unquantized model"},
        {"auto_map", "the model runs code of its own; if that computes what its model_type does, remove this"}}) {
    if (config.has(key)) config.refuse(key, reason);
  }
  if (!config.text("architectures.0", "ForCausalLM").ends_with("ForCausalLM")) {
    config.refuse("architectures", "only a causal language model is imported");
  }
  if (config.real("attention_dropout", 0) != 0) config.note("attention_dropout", "cinch has no dropout");
}

void read_experts(ForeignConfig& config, const Family& family, ResolvedSettings& out) {
  const Keys keys = family.experts_keys();
  out.set("model.moe.experts", to_string(config.integer(keys[1], config.integer(keys[0]))));
  out.set("model.moe.top_k", to_string(config.integer("num_experts_per_tok")));
  out.set("model.moe.inner", to_string(config.integer(family.inner_key())));
  if (family.has("norm_topk_prob") && !config.flag("norm_topk_prob", false)) out.set("model.moe.normalize", "false");
  if (config.has("router_aux_loss_coef")) {
    config.note("router_aux_loss_coef", "cinch's router loss is another; its weight is model.moe.aux_weight");
  }
  config.ignore_if("router_jitter_noise", "0");
  config.ignore("", {"intermediate_size"});
}

// Returns the head size.
int64_t read_heads(ForeignConfig& config, ResolvedSettings& out) {
  const int64_t width = config.integer("hidden_size");
  const int64_t heads = config.integer("num_attention_heads");
  const int64_t size = config.integer("head_dim", width / std::max<int64_t>(heads, 1));
  out.set("model.heads", to_string(heads));
  out.set("model.kv_heads", to_string(config.integer("num_key_value_heads", heads)));
  if (heads * size != width) out.set("model.head_size", to_string(size));
  return size;
}

void read_family(ForeignConfig& config, const Family& family, ResolvedSettings& out) {
  const int64_t head_size = read_heads(config, out);
  if (family.has_experts()) {
    read_experts(config, family, out);
  } else {
    out.set("model.mlp_inner", to_string(config.integer("intermediate_size")));
  }
  for (const auto& [key, value] : family.always) out.set("model." + key, value);
  if (family.has("attention_bias") && config.flag("attention_bias", false)) out.set("model.attention_bias", "qkvo");
  if (family.has("mlp_bias") && config.flag("mlp_bias", false)) out.set("model.bias", "true");
  for (const char* key : {"attention_bias", "mlp_bias"}) config.ignore_if(key, "false");
  if (family.has("logits_scaling")) {
    const double attention = config.real("attention_multiplier") * std::sqrt(static_cast<double>(head_size));
    out.set("model.multipliers.embedding", number_yaml(config.real("embedding_multiplier")));
    out.set("model.multipliers.residual", number_yaml(config.real("residual_multiplier")));
    out.set("model.multipliers.attention", number_yaml(attention));
    out.set("model.multipliers.logits", number_yaml(1 / config.real("logits_scaling")));
  }
  read_windows_and_rope(config, family, out);
  check_function(config);
}

// Whatever an export left under "cinch" is a key of `model`.
void read_own(ForeignConfig& config, ResolvedSettings& out) {
  // Since format 2, the usual keys have only the first layer's.
  if (config.integer("cinch.format") < 2) read_heads(config, out);
  if (config.text("cinch.kind", "transformer") == "transformer") {
    const double theta = config.real("rope_theta", own_family().default_theta());
    out.set("model.rope_theta", number_yaml(config.real("rope_parameters.rope_theta", theta)));
  }
  // Quoted unless it is a plain word or number.
  const auto value = [&](const std::string& key) {
    const std::string text = config.text(key);
    const bool plain =
        !text.empty() && text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_.+-") == std::string::npos;
    return plain ? text : quote_yaml(text);
  };
  for (const std::string& ours : model::ModelSettings::keys()) {
    const std::string key = "cinch" + ours.substr(ours.find('.'));
    if (ours == "model.init_from" || !config.has(key)) continue;
    const Keys items = config.keys_under(key);
    if (items.empty()) out.set(ours, value(key));
    if (items.empty() || items.front() != key + ".0") continue;
    out.set(ours, "[" + join(transformed(items, value), ", ") + "]");
  }
  if (config.has("quantization_config")) config.refuse("quantization_config", "import the unquantized model");
  // These follow from the rest.
  config.ignore("", {"auto_map", "intermediate_sizes", "score_scales", "attention_shapes", "num_attention_heads",
                     "num_key_value_heads", "rope_parameters"});
}

void read_tokens(ForeignConfig& config, ResolvedSettings& out) {
  out.set("data.sequence", to_string(config.integer("max_position_embeddings")));
  if (config.has("cinch_data.eos")) out.set("data.eos", to_string(config.integer("cinch_data.eos")));
  if (config.flag("cinch_data.documents", false)) out.set("data.documents", "true");
  if (config.has("cinch_data.pad")) out.set("data.pad", to_string(config.integer("cinch_data.pad")));
  config.ignore("", {"bos_token_id", "eos_token_id"});
}

}  // namespace

const Family& family_in(ForeignConfig& config) {
  const std::string name = config.text("model_type");
  if (name == own_family().model_type) return own_family();
  for (const Family& family : families()) {
    if (family.model_type == name) return family;
  }
  const std::map<std::string, std::string> near_misses{{"olmo", "norms that subtract the mean"},
                                                       {"qwen2_moe", "a gate on its shared expert"},
                                                       {"gemma", "a GELU, and norms that add 1 to their weights"},
                                                       {"gpt2", "learned positions and a GELU"},
                                                       {"gpt_neox", "partial RoPE and a GELU"}};
  throw InputError("cannot import {}: model_type = {}{}; cinch imports {} and its own exports", config.file().string(),
                   printable(name),
                   near_misses.contains(name) ? " has " + near_misses.at(name) : " is another architecture",
                   join(transformed(families(), &Family::model_type), ", "));
}

ResolvedSettings from_hugging_face(ForeignConfig& config) {
  const Family& family = family_in(config);
  const bool is_own = &family == &own_family();
  if (is_own && config.integer("cinch.format") > kExportFormat) {
    throw InputError("{} was written by a newer cinch; use that one", config.file().string());
  }
  for (const auto& [key, value] : family.all_defaults()) config.assume(key, value);
  ResolvedSettings out;
  out.set("model.vocab", to_string(config.integer("vocab_size")));
  out.set("model.width", to_string(config.integer("hidden_size")));
  out.set("model.layers", to_string(config.integer("num_hidden_layers")));
  is_own ? read_own(config, out) : read_family(config, family, out);
  out.set("model.norm_eps", number_yaml(config.real("rms_norm_eps")));
  out.set("model.tie_embeddings", config.flag("tie_word_embeddings", false) ? "true" : "false");
  read_tokens(config, out);
  config.check();
  config.ignore("", {"_name_or_path", "_attn_implementation_autoset", "architectures", "dtype", "initializer_range",
                     "is_llama_config", "max_window_layers", "output_router_logits", "pad_token_id", "pretraining_tp",
                     "torch_dtype", "transformers_version", "transformers.js_config", "use_cache"});
  return out;
}

}  // namespace cinch::tools::convert
