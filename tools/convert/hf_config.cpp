#include "tools/convert/hf_config.h"

#include <map>

#include "core/error.h"
#include "core/text.h"
#include "core/transformed.h"
#include "core/yaml.h"

namespace cinch::tools::convert {
namespace {

using std::to_string;

HfFamily read_family(ForeignConfig& config) {
  const std::string name = config.text("model_type");
  for (const HfFamily& family : {kLlama, kMistral, kMixtral, kCinch}) {
    if (family.model_type == name) return family;
  }
  const std::map<std::string, std::string> near_misses{{"olmo", "norms that subtract the mean"},
                                                       {"olmo2", "q/k norms, and norms after its branches"},
                                                       {"olmoe", "q/k norms"},
                                                       {"qwen2", "biases"},
                                                       {"qwen2_moe", "biases and a shared expert"},
                                                       {"qwen3", "q/k norms"},
                                                       {"qwen3_moe", "q/k norms"},
                                                       {"gemma", "a GELU, and a head size of its own"},
                                                       {"gpt2", "biases, learned positions and a GELU"},
                                                       {"gpt_neox", "biases and a GELU"}};
  throw InputError("cannot import {}: model_type = {}{}; cinch imports llama, mistral, mixtral and its own exports",
                   config.file().string(), printable(name),
                   near_misses.contains(name) ? " has " + near_misses.at(name) : " is another architecture");
}

void check_function(ForeignConfig& config, int64_t width, int64_t heads) {
  if (const std::string activation = config.text("hidden_act", "silu"); activation != "silu" && activation != "swish") {
    config.refuse("hidden_act", "only silu is imported");
  }
  for (const char* key : {"attention_bias", "mlp_bias"}) config.require(key, "false", "biases are not imported");
  if (config.has("head_dim") && config.integer("head_dim") * heads != width) {
    config.refuse("head_dim",
                  fmt::format("only a head size of the width over the heads, {} / {}, is imported", width, heads));
  }
  for (const std::string section : {"rope_scaling", "rope_parameters"}) {
    if (config.text(section + ".rope_type", config.text(section + ".type", "default")) != "default") {
      config.refuse(section, "cinch has no scaled RoPE");
    }
  }
  for (const char* key : {"partial_rotary_factor", "rope_parameters.partial_rotary_factor"}) {
    config.require(key, "1", "cinch's RoPE covers the whole head");
  }
  config.require("rope_interleaved", "false", "cinch's RoPE pairs the two halves of a head");
  if (config.has("quantization_config")) config.refuse("quantization_config", "import the unquantized model");
  const std::string architecture = config.text("architectures.0", "ForCausalLM");
  if (!architecture.ends_with("ForCausalLM"))
    config.refuse("architectures", "only a causal language model is imported");
  if (config.real("attention_dropout", 0) != 0) config.note("attention_dropout", "cinch has no dropout");
}

void read_llama(ForeignConfig& config, const HfFamily& family, ResolvedSettings& out) {
  if (config.has("auto_map"))
    config.refuse("auto_map", "the model runs code of its own; if that is a plain Llama, remove this");
  const std::string inner = to_string(config.integer("intermediate_size"));
  if (family.type == ModelType::Mixtral) {
    out.set("model.moe.experts", to_string(config.integer("num_local_experts", config.integer("num_experts", 8))));
    out.set("model.moe.top_k", to_string(config.integer("num_experts_per_tok", 2)));
    out.set("model.moe.inner", inner);
    if (config.has("router_aux_loss_coef")) {
      config.note("router_aux_loss_coef", "cinch's router loss is another; its weight is model.moe.aux_weight");
    }
    config.ignore_if("router_jitter_noise", "0");
  } else {
    out.set("model.mlp_inner", inner);
  }
}

// Whatever an export left under "cinch" is a key of `model`.
void read_own(ForeignConfig& config, ResolvedSettings& out) {
  if (config.integer("cinch.format") > kExportFormat) {
    throw InputError("{} was written by a newer cinch; use that one", config.file().string());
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
  // These follow from the rest.
  config.ignore("", {"auto_map", "intermediate_sizes", "score_scales", "attention_shapes"});
}

void read_tokens(ForeignConfig& config, const HfFamily& family, ResolvedSettings& out) {
  int64_t context = config.integer("max_position_embeddings", family.context);
  if (family.type != ModelType::Llama && !config.is_null("sliding_window")) {
    const int64_t window = config.integer("sliding_window", family.window);
    if (window > 0) out.set("model.window", to_string(window));
    if (window > 0 && window < context) {
      config.note("sliding_window", fmt::format("cinch has no window, so the context is cut from {} to {}, within "
                                                "which the model is the same",
                                                context, window));
      context = window;
    }
  }
  out.set("data.sequence", to_string(context));
  if (config.has("cinch_data.eos")) out.set("data.eos", to_string(config.integer("cinch_data.eos")));
  if (config.flag("cinch_data.documents", false)) out.set("data.documents", "true");
  if (config.has("cinch_data.pad")) out.set("data.pad", to_string(config.integer("cinch_data.pad")));
  config.ignore("", {"bos_token_id", "eos_token_id"});
}

}  // namespace

ResolvedSettings from_hugging_face(ForeignConfig& config) {
  const HfFamily family = read_family(config);
  const int64_t width = config.integer("hidden_size");
  const bool attends = family.type != ModelType::Cinch || config.text("cinch.kind", "transformer") == "transformer";
  const int64_t heads = attends ? config.integer("num_attention_heads") : 0;
  const bool grouped = family.kv_heads > 0 && !config.is_null("num_key_value_heads");
  const int64_t kv_heads = config.integer("num_key_value_heads", grouped ? family.kv_heads : heads);
  ResolvedSettings out;
  out.set("model.vocab", to_string(config.integer("vocab_size")));
  out.set("model.width", to_string(width));
  out.set("model.layers", to_string(config.integer("num_hidden_layers")));
  // Since format 2, these are only the first layer's, and "cinch" has the settings.
  if (family.type != ModelType::Cinch || config.integer("cinch.format") < 2) {
    out.set("model.heads", to_string(heads));
    out.set("model.kv_heads", to_string(kv_heads));
  }
  if (family.type == ModelType::Cinch) {
    read_own(config, out);
  } else {
    read_llama(config, family, out);
  }
  out.set("model.norm_eps", number_yaml(config.real("rms_norm_eps", family.norm_eps)));
  const double theta = config.real("rope_scaling.rope_theta", config.real("rope_theta", family.rope_theta));
  if (attends) out.set("model.rope_theta", number_yaml(config.real("rope_parameters.rope_theta", theta)));
  // Saving one of ours again, transformers 4 leaves the key out if it is true.
  out.set("model.tie_embeddings",
          config.flag("tie_word_embeddings", family.type == ModelType::Cinch) ? "true" : "false");
  read_tokens(config, family, out);
  check_function(config, width, heads);
  config.check();
  config.ignore("", {"_name_or_path", "_attn_implementation_autoset", "architectures", "dtype", "initializer_range",
                     "is_llama_config", "output_router_logits", "pad_token_id", "pretraining_tp", "torch_dtype",
                     "transformers_version", "transformers.js_config", "use_cache"});
  return out;
}

}  // namespace cinch::tools::convert
