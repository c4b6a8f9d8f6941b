#include "tools/convert/export_config.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/transformed.h"
#include "core/yaml.h"
#include "io/file/atomic_output.h"
#include "tools/convert/export_family.h"
#include "tools/convert/hf_config.h"

namespace cinch::tools::convert {
namespace {

namespace fs = io::fs;
using io::Json;

// Resolved values are JSON, but for bare words.
Json resolved_json(const std::string& yaml) {
  if (Json::accept(yaml)) return Json::parse(yaml);
  if (!yaml.starts_with('[')) return yaml;
  return transformed(parse_yaml(yaml, "the settings", false).children, &SettingsNode::text);
}

// Every key of `model` that has no name in `transformers`, nested as in our settings.
Json own_settings(const inference::StoredModel& stored) {
  const std::set<std::string> elsewhere{"vocab",          "width",     "layers",        "scaling.stds",     "norm_eps",
                                        "tie_embeddings", "init_from", "init_checksum", "scaling.tuned_for"};
  Json settings = {{"format", kExportFormat}, {"widths", stored.model().widths}};
  for (const auto& [key, yaml] : stored.model_keys().entries()) {
    std::string name = key.substr(key.find('.') + 1);
    const Json value = resolved_json(yaml);
    if (elsewhere.contains(name) || name.starts_with("widths") || (name == "rope_theta" && !value.is_array())) continue;
    std::ranges::replace(name, '.', '/');
    settings[Json::json_pointer("/" + name)] = value;
  }
  return settings;
}

void describe_own(const inference::StoredModel& stored, Json& config) {
  const model::ModelSettings& model = stored.model();
  describe_sizes(model, config);
  for (const char* key : {"score_scales", "attention_shapes", "rope_parameters"}) config.erase(key);
  config["auto_map"] = {{"AutoConfig", "modeling_cinch.CinchConfig"},
                        {"AutoModelForCausalLM", "modeling_cinch.CinchForCausalLM"}};
  config["intermediate_sizes"] = model.inners;
  if (model.has_attention()) config["rope_theta"] = model.ropes.front().theta;
  for (int64_t layer = 0; layer < model.layers() && model.has_attention(); ++layer) {
    config["attention_shapes"].push_back({model.heads[layer], model.kv_heads[layer], model.head_sizes[layer]});
  }
  config["cinch"] = own_settings(stored);
}

// The keys of `data` that change the model's loss, and have no name in `transformers`.
void add_data_settings(const inference::StoredModel& stored, Json& config) {
  config.erase("cinch_data");
  if (stored.data().documents) config["cinch_data"]["documents"] = true;
  if (stored.data().pad) config["cinch_data"]["pad"] = *stored.data().pad;
}

bool is_of(const Json& source, const Family& family) { return source.value("model_type", Json()) == family.model_type; }

// An import may have stated more than cinch can take in one pass.
int64_t imported_context(const Json& source, const Family& family) {
  if (!is_of(source, family)) return 0;
  const Json stated = source.value("max_position_embeddings", Json());
  return stated.is_number_integer() ? stated.get<int64_t>()
                                    : std::stoll(family.all_defaults().at("max_position_embeddings"));
}

// The config.json that the model was imported with. If it has grown into another type since, only the ids of that.
Json first_config(const Json& source, const Family& family) {
  Json config = Json::object();
  for (const auto& entry : source.items()) {
    if (is_of(source, family) || entry.key().ends_with("_token_id")) config[entry.key()] = entry.value();
  }
  config.update(
      {{"architectures", Json::array({family.class_name + "ForCausalLM"})}, {"model_type", family.model_type}});
  // Left out, this would be the family's own, whose embedding it does not train.
  if (!is_of(source, family)) config.emplace("pad_token_id", nullptr);
  return config;
}

void restate_context(io::HfFiles& files, int64_t context) {
  Json tokenizer = json_in(files, "tokenizer_config.json");
  if (!tokenizer.contains("model_max_length")) return;
  tokenizer["model_max_length"] = context;
  files["tokenizer_config.json"] = tokenizer.dump(2) + "\n";
}

}  // namespace

ExportedConfig config_of(const inference::StoredModel& stored, int64_t own_context, int64_t asked_context) {
  const Json source = json_in(stored.hf_files(), "config.json");
  const auto start = [&](const Family& family) {
    Json config = first_config(source, family);
    config["max_position_embeddings"] =
        asked_context > 0 ? asked_context : std::max(own_context, imported_context(source, family));
    return config;
  };
  for (const bool was_imported : {true, false}) {
    for (const Family& family : families()) {
      if (is_of(source, family) != was_imported) continue;
      const std::optional<Json> config = as_family(stored.model(), family, start(family), was_imported);
      if (config) return {&family, *config};
    }
  }
  ExportedConfig own{&own_family(), start(own_family())};
  describe_own(stored, own.json);
  return own;
}

Json json_in(const io::HfFiles& files, const std::string& name) {
  const bool is_json = files.contains(name) && Json::accept(files.at(name));
  Json value = is_json ? io::parse_json(files.at(name)) : files.contains(name) ? Json() : Json::object();
  if (!value.is_object()) throw InputError("the model's {} is not a JSON object; copy it again", name);
  return value;
}

void write_configs(const fs::path& folder, const inference::StoredModel& stored, const io::TokenSpec& tokens,
                   bool has_tokenizer, ExportedConfig config, io::StoredAs type) {
  set_any(config.json, {"torch_dtype", "dtype"}, type == io::StoredAs::F32 ? "float32" : "bfloat16");
  add_data_settings(stored, config.json);
  io::HfFiles files = token_files(stored, tokens, has_tokenizer, config.json);
  const auto context = config.json.at("max_position_embeddings").get<int64_t>();
  if (context != imported_context(json_in(stored.hf_files(), "config.json"), *config.family)) {
    restate_context(files, context);
  }
  io::write_hf_files(files, folder);
  // Last, so that a partial folder that was left behind does not load.
  io::write_atomically(folder / "config.json", config.json.dump(2) + "\n");
}

}  // namespace cinch::tools::convert
