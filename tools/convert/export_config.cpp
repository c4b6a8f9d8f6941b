#include "tools/convert/export_config.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/error.h"
#include "io/file/atomic_output.h"

namespace cinch::tools::convert {
namespace {

namespace fs = io::fs;
using io::Json;

// Every key of `model` that has no name in `transformers`, nested as in our settings.
Json own_settings(const inference::StoredModel& stored) {
  const std::set<std::string> elsewhere{
      "vocab",      "width",          "layers",    "scaling.stds",  "norm_eps",
      "rope_theta", "tie_embeddings", "init_from", "init_checksum", "scaling.tuned_for"};
  Json settings = {{"format", kExportFormat}, {"widths", stored.model().widths}};
  for (const auto& [key, yaml] : stored.model_keys().entries()) {
    std::string name = key.substr(key.find('.') + 1);
    if (elsewhere.contains(name) || name.starts_with("widths")) continue;
    std::ranges::replace(name, '.', '/');
    // Resolved values are JSON, but for bare words.
    settings[Json::json_pointer("/" + name)] = Json::accept(yaml) ? Json::parse(yaml) : Json(yaml);
  }
  return settings;
}

// The keys of `data` that change the model's loss, and have no name in `transformers`.
void add_data_settings(const inference::StoredModel& stored, Json& config) {
  config.erase("cinch_data");
  if (stored.data().documents) config["cinch_data"]["documents"] = true;
  if (stored.data().pad) config["cinch_data"]["pad"] = *stored.data().pad;
}

// The config.json that the model was imported with. If it has grown into another type since, only the ids of that.
Json source_config(const inference::StoredModel& stored, const HfFamily& family) {
  const Json source = json_in(stored.hf_files(), "config.json");
  Json kept = Json::object();
  for (const auto& entry : source.items()) {
    if (source["model_type"] == family.model_type || entry.key().ends_with("_token_id"))
      kept[entry.key()] = entry.value();
  }
  return kept;
}

// Under each name that the config has for it, or else the last.
void set_any(Json& config, std::initializer_list<const char*> names, const Json& value) {
  bool is_set = false;
  for (const char* name : names) {
    const Json::json_pointer key(name);
    if (!config.contains(key) && (is_set || name != *std::rbegin(names))) continue;
    config[key] = value;
    is_set = true;
  }
}

Json model_config(const inference::StoredModel& stored, const HfFamily& family, io::StoredAs dtype) {
  const model::ModelSettings& model = stored.model();
  Json config = source_config(stored, family);
  config.update({{"architectures", Json::array({fmt::format("{}ForCausalLM", family.class_name)})},
                 {"model_type", family.model_type},
                 {"vocab_size", model.vocab},
                 {"hidden_size", model.width},
                 {"num_hidden_layers", model.layers()},
                 {"rms_norm_eps", model.norm_eps},
                 {"tie_word_embeddings", model.tie_embeddings}});
  set_any(config, {"/dtype", "/torch_dtype"}, dtype == io::StoredAs::F32 ? "float32" : "bfloat16");
  if (model.has_attention()) {
    config.update({{"num_attention_heads", model.heads.front()}, {"num_key_value_heads", model.kv_heads.front()}});
    set_any(config, {"/rope_parameters/rope_theta", "/rope_scaling/rope_theta", "/rope_theta"}, model.ropes.front().theta);
  }
  if (family.type == ModelType::Mixtral) {
    set_any(config, {"/num_experts", "/num_local_experts"}, model.experts);
    config["num_experts_per_tok"] = model.top_k;
  }
  if (family.type != ModelType::Cinch) {
    config["intermediate_size"] = model.inners.front();
    config.emplace("hidden_act", "silu");
    if (config.value("head_dim", Json()).is_number()) config["head_dim"] = model.head_sizes.front();
    return config;
  }
  for (const char* key : {"score_scales", "attention_shapes"}) config.erase(key);
  config["auto_map"] = {{"AutoConfig", "modeling_cinch.CinchConfig"},
                        {"AutoModelForCausalLM", "modeling_cinch.CinchForCausalLM"}};
  config["intermediate_sizes"] = model.inners;
  for (int64_t layer = 0; layer < model.layers() && model.has_attention(); ++layer) {
    config["score_scales"].push_back(model.scaling.score_scale(model.head_sizes[layer]));
    config["attention_shapes"].push_back({model.heads[layer], model.kv_heads[layer], model.head_sizes[layer]});
  }
  config["cinch"] = own_settings(stored);
  return config;
}

// The default model has a Llama's parts. So any option but these, a new one too, rules Llama out unless it has its
// default.
bool has_llamas_parts(const inference::StoredModel& stored) {
  // The sizes, what a Llama's config.json states, and what is folded into the weights or matters only to training.
  const std::set<std::string> free{"vocab",          "width",     "widths",    "layers",       "heads",
                                   "kv_heads",       "head_size", "expand",    "mlp_ratio",    "mlp_inner",
                                   "recipe",         "moe",       "norm_eps",  "rope_theta",   "window",
                                   "tie_embeddings", "scaling",   "init_from", "init_checksum"};
  Settings defaults(parse_settings("model: {vocab: 2, width: 64, layers: 1, heads: 1}", "defaults"),
                    model::ModelSettings::keys());
  model::ModelSettings::read(defaults);
  return std::ranges::all_of(stored.model_keys().entries(), [&](const auto& entry) {
    const std::string name = entry.first.substr(entry.first.find('.') + 1);
    return free.contains(name.substr(0, name.find('.'))) || defaults.resolved().find(entry.first) == entry.second;
  });
}

bool has_llamas_sizes(const model::ModelSettings& model) {
  const auto all_are = [&](const std::vector<int64_t>& sizes, int64_t size) {
    return std::ranges::count(sizes, size) == model.layers();
  };
  return all_are(model.widths, model.width) && all_are(model.inners, model.inners.front()) &&
         all_are(model.heads, model.heads.front()) && all_are(model.kv_heads, model.kv_heads.front()) &&
         all_are(model.head_sizes, model.head_sizes.front()) &&
         model.heads.front() * model.head_sizes.front() == model.width;
}

// An import may have stated more than cinch can take, as with a sliding window.
int64_t imported_context(const inference::StoredModel& stored, const HfFamily& family) {
  const Json source = json_in(stored.hf_files(), "config.json");
  if (source.value("model_type", Json()) != family.model_type) return 0;
  const Json stated = source.value("max_position_embeddings", Json());
  return stated.is_number_integer() ? stated.get<int64_t>() : family.context;
}

void restate_context(io::HfFiles& files, int64_t context) {
  Json tokenizer = json_in(files, "tokenizer_config.json");
  if (!tokenizer.contains("model_max_length")) return;
  tokenizer["model_max_length"] = context;
  files["tokenizer_config.json"] = tokenizer.dump(2) + "\n";
}

}  // namespace

HfFamily family_of(const inference::StoredModel& stored) {
  if (!has_llamas_parts(stored) || !has_llamas_sizes(stored.model())) return kCinch;
  const Json source = json_in(stored.hf_files(), "config.json").value("model_type", Json());
  if (stored.model().experts > 0) return source == kMixtral.model_type ? kMixtral : kCinch;
  return source == kMistral.model_type ? kMistral : kLlama;
}

Json json_in(const io::HfFiles& files, const std::string& name) {
  const bool is_json = files.contains(name) && Json::accept(files.at(name));
  Json value = is_json ? io::parse_json(files.at(name)) : files.contains(name) ? Json() : Json::object();
  if (!value.is_object()) throw InputError("the model's {} is not a JSON object; copy it again", name);
  return value;
}

double llama_factor(const model::ModelSettings& model, Role role) {
  const model::Scaling& scaling = model.scaling;
  const int64_t head_size = model.head_sizes.front();
  if (role == Role::Embedding) return scaling.embedding_mult;
  // The final norm weight stands in for the head, which may be the embedding.
  if (role == Role::FinalNormWeight)
    return 1 / (scaling.width_mult * (model.tie_embeddings ? scaling.embedding_mult : 1));
  if (role == Role::Query) return scaling.score_scale(head_size) / (1 / std::sqrt(static_cast<double>(head_size)));
  return is_branch_output(role) ? scaling.residual_mult : 1;
}

void write_configs(const fs::path& folder, const inference::StoredModel& stored,
                   const std::optional<io::Tokenizer>& tokenizer, int64_t context, io::StoredAs type) {
  const io::TokenSpec tokens = stored.tokens(tokenizer.value_or(io::Tokenizer()), stored.data());
  const HfFamily family = family_of(stored);
  Json config = model_config(stored, family, type);
  const int64_t imported = imported_context(stored, family);
  if (context == 0) context = std::max(tokens.context, imported);
  config["max_position_embeddings"] = context;
  add_data_settings(stored, config);
  io::HfFiles files = token_files(stored, tokens, tokenizer.has_value(), config);
  if (context != imported) restate_context(files, context);
  io::write_hf_files(files, folder);
  // Last, so that a partial folder that was left behind does not load.
  io::write_atomically(folder / "config.json", config.dump(2) + "\n");
}

}  // namespace cinch::tools::convert
