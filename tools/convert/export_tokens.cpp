#include <algorithm>

#include "io/tokenizer/bpe/formats.h"
#include "tools/convert/export_config.h"

namespace cinch::tools::convert {
namespace {

using io::Json;
using io::or_null;

constexpr const char* kTokenizerConfig = "tokenizer_config.json";
constexpr const char* kTokenMap = "special_tokens_map.json";
constexpr const char* kGeneration = "generation_config.json";

// The first id that passes the test.
template <typename Test>
std::optional<int32_t> find_id(const io::Tokenizer& tokenizer, const Test& test) {
  for (int32_t id = 0; id < tokenizer.size(); ++id) {
    if (test(id)) return id;
  }
  return std::nullopt;
}

std::optional<int32_t> id_named(const io::Tokenizer& tokenizer, const Json& token) {
  const Json name = token.is_object() ? token.value("content", Json()) : token;
  return find_id(tokenizer, [&](int32_t id) { return name == tokenizer.name_of(id); });
}

// Has `transformers` put the model's start token before a text, and nothing else around it.
void set_start(const io::TokenSpec& tokens, io::HfFiles& files, Json& config) {
  const std::string name = tokens.bos ? tokens.tokenizer.name_of(*tokens.bos) : "";
  if (tokens.bos && name.empty()) {
    throw InputError("data.bos = {} is not one of the tokenizer's tokens; name the right one with --tokenizer",
                     *tokens.bos);
  }
  if (files.contains("tokenizer.json")) {
    io::bpe::Tree tokenizer = io::bpe::parse_object(files.at("tokenizer.json"));
    tokenizer["post_processor"] = tokens.bos ? io::bpe::start_processor(name, *tokens.bos) : io::bpe::Tree();
    files["tokenizer.json"] = tokenizer.dump() + "\n";
  }
  config.update({{"add_bos_token", tokens.bos.has_value()}, {"add_eos_token", false}});
  if (tokens.bos) config["bos_token"] = name;
}

// For a model that cinch trained from the start. Without an end and a padding, `transformers` cannot make a batch.
void complete(const io::TokenSpec& tokens, io::HfFiles& files, Json& config) {
  const io::Tokenizer& tokenizer = tokens.tokenizer;
  const Json map = json_in(files, kTokenMap);
  for (const auto& entry : map.items()) {
    if (config[entry.key()].is_null()) config[entry.key()] = entry.value();
  }
  files.erase(kTokenMap);
  // This class takes tokenizer.json as it stands, as cinch does, where a model's own class would rebuild parts of it.
  config.update({{"tokenizer_class", "PreTrainedTokenizerFast"},
                 {"clean_up_tokenization_spaces", false},
                 {"model_input_names", Json::array({"input_ids", "attention_mask"})},
                 {"padding_side", "left"}});
  for (const char* key : {"auto_map", "split_special_tokens", "model_max_length"}) config.erase(key);
  const std::optional<int32_t> first_added = find_id(tokenizer, [&](int32_t id) { return tokenizer.is_added(id); });
  // Ordinary tokens must serve, and their spelling in a text must not be taken for them.
  if (!first_added) config["split_special_tokens"] = true;
  if (tokens.eos && (first_added ? tokenizer.is_added(*tokens.eos) : *tokens.eos < tokenizer.size())) {
    config["eos_token"] = tokenizer.name_of(*tokens.eos);
  }
  if (id_named(tokenizer, config["pad_token"])) return;
  config["pad_token"] = config.value("eos_token", Json());
  if (config["pad_token"].is_null()) config["pad_token"] = tokenizer.name_of(first_added.value_or(0));
}

// Returns its tokenizer_config.json.
Json add_tokenizer(const io::TokenSpec& tokens, bool is_imported, const Json& model, io::HfFiles& files) {
  const io::Tokenizer& tokenizer = tokens.tokenizer;
  files = tokenizer.files();
  const Json before = json_in(files, kTokenizerConfig);
  Json config = before;
  const std::span<const int32_t> start = tokens.bos ? std::span(&*tokens.bos, 1) : std::span<const int32_t>();
  // A SentencePiece model has no post-processor.
  if ((files.contains("tokenizer.json") && !std::ranges::equal(start, tokenizer.prefix())) ||
      tokens.bos != tokenizer.bos() ||
      (!is_imported && (!tokenizer.suffix().empty() || config.value("add_eos_token", Json()) == true))) {
    set_start(tokens, files, config);
  }
  if (!is_imported || tokenizer.is_bytes()) {
    complete(tokens, files, config);
    config["model_max_length"] = model.at("max_position_embeddings");
  }
  // Otherwise the model's type names the class, and that of cinch has none.
  if (model.at("model_type") == "cinch") config.emplace("tokenizer_class", "PreTrainedTokenizerFast");
  if (config != before) files[kTokenizerConfig] = config.dump(2) + "\n";
  return config;
}

// Without a generation_config.json, `transformers` takes these from config.json.
Json generation_in(const Json& config) {
  Json generation = Json::object();
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id", "do_sample", "temperature", "top_k", "top_p",
                          "typical_p", "max_length", "min_length", "num_beams", "repetition_penalty", "length_penalty",
                          "no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"}) {
    if (config.contains(key)) generation[key] = config[key];
  }
  return generation;
}

// Those that it names keep their order.
void add_stops(const io::TokenSpec& tokens, Json& generation) {
  const Json before = generation.value("eos_token_id", Json());
  Json ids = Json::array();
  for (const Json& id : before) ids.push_back(id);
  for (const int32_t id : tokens.stops) {
    if (std::ranges::find(ids, Json(id)) == ids.end()) ids.push_back(id);
  }
  if (ids.size() > before.size()) generation["eos_token_id"] = ids.size() == 1 ? ids.front() : ids;
}

// As in `cinch generate`, ids that only pad the vocabulary are never drawn.
void suppress_unused(const io::TokenSpec& tokens, int64_t vocab, Json& generation) {
  const Range unused{tokens.tokenizer.size(), vocab};
  for (int64_t id = unused.begin; id < unused.end && unused.size() <= kMostUnusedIds; ++id) {
    if (!tokens.stops_at(static_cast<int32_t>(id))) generation["suppress_tokens"].push_back(id);
  }
}

}  // namespace

io::HfFiles token_files(const inference::StoredModel& stored, const io::TokenSpec& tokens, bool has_tokenizer,
                        Json& config) {
  const io::HfFiles& source = stored.hf_files();
  const bool is_imported = source.contains("config.json");
  io::HfFiles files = source;
  files.erase("config.json");
  const Json tokenizer = has_tokenizer ? add_tokenizer(tokens, is_imported, config, files) : Json::object();
  // Left out, these would be Llama's own. Without a start token, a document begins after the end of another.
  if (!is_imported) config.update({{"bos_token_id", or_null(tokens.eos)}, {"eos_token_id", or_null(tokens.eos)}});
  Json generation = source.contains(kGeneration) ? json_in(source, kGeneration) : generation_in(config);
  if (tokens.bos) config["bos_token_id"] = generation["bos_token_id"] = *tokens.bos;
  add_stops(tokens, generation);
  if (!is_imported) {
    // Not in config.json, as a Llama would not train its padding's embedding, which may be a real token's.
    generation["pad_token_id"] =
        or_null(has_tokenizer ? id_named(tokens.tokenizer, tokenizer["pad_token"]) : tokens.eos);
    if (has_tokenizer) suppress_unused(tokens, stored.model().vocab, generation);
  }
  files[kGeneration] = generation.dump(2) + "\n";

  // What `cinch import` would take to end a document.
  std::optional<int32_t> implied = id_named(tokens.tokenizer, tokenizer.value("eos_token", Json()));
  if (!implied) implied = tokens.tokenizer.eos();
  if (!implied && !is_imported) implied = tokens.eos;
  if (!implied && !io::end_ids(source).empty()) implied = io::end_ids(source).front();
  if (tokens.eos && tokens.eos != implied) config["cinch_data"]["eos"] = *tokens.eos;
  return files;
}

}  // namespace cinch::tools::convert
