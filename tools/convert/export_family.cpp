#include "tools/convert/export_family.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/transformed.h"
#include "model/model.h"
#include "tools/convert/hf_config.h"
#include "train/setup/initial_weights.h"

namespace cinch::tools::convert {
namespace {

using io::Json;
using model::ModelSettings;
using model::Rope;

bool folds_multipliers(const Family& family) { return !family.has("logits_scaling") && &family != &own_family(); }

// Without the last digit, which is the noise of taking it apart and putting it together.
double rounded(double value) { return std::stod(fmt::format("{:.15g}", value)); }

void describe_layers(const ModelSettings& model, const Family& family, Json& config) {
  describe_sizes(model, config);
  config.emplace("hidden_act", "silu");
  config[family.inner_key()] = model.inners.front();
  config.emplace("intermediate_size", model.inners.front());
  const auto set = [&](const char* key, const Json& value) {
    if (family.has(key)) config[key] = value;
  };
  set("attention_bias", model.attention_bias == model::AttentionBias::Qkvo);
  set("mlp_bias", model.bias);
  set("num_experts_per_tok", model.top_k);
  set("norm_topk_prob", model.normalizes_top_k);
  set("embedding_multiplier", model.scaling.embedding_mult);
  set("residual_multiplier", model.scaling.residual_mult);
  set("attention_multiplier", rounded(model.scaling.score_scale(model.head_sizes.front())));
  set("logits_scaling", rounded(model.scaling.width_mult));
  if (family.has("head_dim") || config.contains("head_dim")) config["head_dim"] = model.head_sizes.front();
  if (family.has_experts()) set_any(config, family.experts_keys(), model.experts);
}

void describe_windows(const ModelSettings& model, const Family& family, Json& config) {
  if (family.has("no_rope_layer_interval")) {
    config["no_rope_layers"] =
        transformed(model.ropes, [](const Rope& rope) { return rope.kind == Rope::Kind::None ? 0 : 1; });
  }
  config.erase("layer_types");
  if (family.windows == Windows::None) return;
  const int64_t window = std::ranges::max(model.windows);
  config["sliding_window"] = window > 0 ? Json(window) : Json();
  if (family.has("use_sliding_window")) config["use_sliding_window"] = window > 0;
  if (family.has("max_window_layers")) config["max_window_layers"] = std::ranges::count(model.windows, 0);
  if (!family.has_layer_types()) return;
  config["layer_types"] =
      transformed(model.windows, [](int64_t size) { return size > 0 ? "sliding_attention" : "full_attention"; });
}

Json scaling_of(const Rope& rope) {
  if (rope.kind == Rope::Kind::Plain || rope.kind == Rope::Kind::None) return {{"rope_type", "default"}};
  Json scaling{{"rope_type", rope.kind_name()}, {"factor", rope.factor}};
  if (rope.kind != Rope::Kind::Linear) scaling["original_max_position_embeddings"] = rope.original_length;
  if (rope.kind == Rope::Kind::Llama3) {
    scaling.update({{"low_freq_factor", rope.low_freq_factor}, {"high_freq_factor", rope.high_freq_factor}});
  }
  if (rope.kind == Rope::Kind::Yarn) {
    scaling.update(
        {{"beta_fast", rope.beta_fast}, {"beta_slow", rope.beta_slow}, {"attention_factor", rope.attention_factor}});
    if (!rope.truncate) scaling["truncate"] = false;
  }
  return scaling;
}

// As published models have it, which every version of `transformers` reads.
void describe_rope(const ModelSettings& model, const Family& family, Json& config) {
  for (const char* key : {"rope_scaling", "rope_parameters", "original_max_position_embeddings"}) config.erase(key);
  config["rope_theta"] = model.ropes.front().theta;
  for (int64_t layer = 0; layer < model.layers(); ++layer) {
    const Rope& rope = model.ropes[layer];
    Json scaling = scaling_of(rope);
    const bool slides = family.has_rope_by_layer_type && model.windows[layer] > 0;
    if (!slides) config["rope_theta"] = rope.theta;
    if (!slides && scaling.contains("factor")) config["rope_scaling"] = scaling;
    scaling["rope_theta"] = rope.theta;
    if (family.has_rope_by_layer_type)
      config["rope_parameters"][slides ? "sliding_attention" : "full_attention"] = scaling;
  }
}

// Llama's class insists that the heads divide the width, and others assume it. The grouped matmul of their experts
// takes only rows of a multiple of 16 bytes, in bf16 too.
bool has_usual_sizes(const ModelSettings& model) {
  if (model.experts > 0 && (model.width % 8 != 0 || model.inners.front() % 8 != 0)) return false;
  return model.width % model.heads.front() == 0;
}

// Two models compute the same if they have the same tensors, and the same of all that a file of weights records.
bool describes(const Json& config, const ModelSettings& model) {
  try {
    ForeignConfig foreign("config.json", config.dump());
    ResolvedSettings settings = from_hugging_face(foreign);
    settings.set("data.sequence", "1");
    const ModelSettings read = checked_model(settings, foreign);
    return train::weights_metadata(read) == train::weights_metadata(model) &&
           model::tensors_of(read) == model::tensors_of(model);
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace

ModelSettings as_written(const ModelSettings& model, const Family& family) {
  ModelSettings written = model;
  if (folds_multipliers(family)) written.scaling = {};
  return written;
}

double folded_factor(const ModelSettings& model, const Family& family, Role role) {
  if (!folds_multipliers(family)) return 1;
  const model::Scaling& scaling = model.scaling;
  if (role == Role::Embedding) return scaling.embedding_mult;
  // The final norm weight stands in for the head, which may be the embedding.
  if (role == Role::FinalNormWeight)
    return 1 / (scaling.width_mult * (model.tie_embeddings ? scaling.embedding_mult : 1));
  // A norm would undo a factor before it.
  const bool ends_query = model.qk_norm == model::QkNorm::None ? role == Role::Query || role == Role::QueryBias
                                                               : role == Role::QueryNormWeight;
  const bool ends_branch =
      model.norm_after ? role == Role::PostNormWeight : is_branch_output(role) || is_output_bias(role);
  const int64_t head_size = model.head_sizes.front();
  if (ends_query) return scaling.score_scale(head_size) / model::Scaling().score_scale(head_size);
  return ends_branch ? scaling.residual_mult : 1;
}

std::optional<Json> as_family(const ModelSettings& model, const Family& family, Json config, bool was_imported) {
  if (!model.has_attention() || (!was_imported && !has_usual_sizes(model))) return std::nullopt;
  const ModelSettings written = as_written(model, family);
  for (const auto describe : {describe_layers, describe_windows, describe_rope}) {
    if (was_imported && describes(config, written)) return config;
    describe(written, family, config);
  }
  return describes(config, written) ? std::optional<Json>(std::in_place, config) : std::nullopt;
}

void describe_sizes(const ModelSettings& model, Json& config) {
  config.update({{"vocab_size", model.vocab},
                 {"hidden_size", model.width},
                 {"num_hidden_layers", model.layers()},
                 {"rms_norm_eps", model.norm_eps},
                 {"tie_word_embeddings", model.tie_embeddings}});
  if (!model.has_attention()) return;
  config.update({{"num_attention_heads", model.heads.front()}, {"num_key_value_heads", model.kv_heads.front()}});
}

void set_any(Json& config, const Keys& names, const Json& value) {
  const auto is_there = [&](const std::string& name) { return config.contains(name); };
  if (std::ranges::none_of(names, is_there)) config[names.front()] = value;
  for (const std::string& name : names) {
    if (is_there(name)) config[name] = value;
  }
}

}  // namespace cinch::tools::convert
