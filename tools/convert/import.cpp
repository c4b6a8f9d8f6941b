#include "tools/convert/import.h"

#include "core/error.h"
#include "core/output.h"
#include "core/text.h"
#include "core/yaml.h"
#include "io/file/atomic_output.h"
#include "model/model.h"
#include "tools/convert/export_config.h"
#include "tools/convert/hf_config.h"
#include "tools/convert/hf_weights.h"
#include "train/setup/initial_weights.h"
#include "train/setup/run_tokens.h"

namespace cinch::tools::convert {
namespace {

namespace fs = io::fs;

void list_left_behind(const ForeignConfig& config) {
  const std::vector<std::string> lines = config.left_behind();
  if (!lines.empty()) fmt::print(stderr, "not carried over:\n  {}\n", join(lines, "\n  "));
}

void import_settings(const ImportRequest& request) {
  ForeignConfig config(request.source);
  if (config.has("model_type")) {
    throw InputError("{} is a Hugging Face model's configuration; name its folder", request.source);
  }
  const std::string yaml = fmt::format("# Imported from lm-engine's settings for {}.\n", counted(request.gpus, "GPU")) +
                           from_lm_engine(config, request.gpus).yaml();
  if (request.output.empty()) {
    print(yaml, "the settings");
  } else {
    io::check_parent(request.output);
    if (io::is_present(request.output)) throw InputError("{} exists; name a new file, or remove it", request.output);
    io::write_atomically(request.output, yaml);
    fmt::print(stderr, "wrote the settings to {}\n", request.output);
  }
  list_left_behind(config);
}

// A model whose tokenizer we cannot read still trains on token files.
std::optional<io::Tokenizer> read_tokenizer(const fs::path& folder, int64_t vocab, ForeignConfig& config) {
  const auto without = [&](const std::string& cause) {
    config.note("the tokenizer", cause + ". Use token files, or name another with data.tokenizer=PATH");
    return std::nullopt;
  };
  if (!io::is_present(folder / "tokenizer.json") && !io::is_present(folder / "tokenizer.model")) {
    return without("the folder has no tokenizer.json or tokenizer.model");
  }
  try {
    io::Tokenizer tokenizer(folder);
    if (tokenizer.prefix().size() > 1) return without("it puts several tokens before a text, and cinch at most one");
    if (tokenizer.size() <= vocab) return tokenizer;
    return without(
        fmt::format("it has {}, and the model only {}", counted(tokenizer.size(), "id"), with_commas(vocab)));
  } catch (const InputError& error) {
    return without(error.what());
  }
}

// The tokenizer's own files are among them only if no `tokenizer` folder will hold those.
io::HfFiles files_to_keep(const fs::path& source, bool has_tokenizer, ForeignConfig& config) {
  io::HfFiles files = has_tokenizer ? io::read_config_files(source) : io::read_hf_files(source);
  for (const char* name : {"config.json", "tokenizer_config.json"}) json_in(files, name);
  if (json_in(files, "generation_config.json").contains("do_sample")) {
    config.note("generation_config.json", "`cinch generate` takes its sampling settings as flags");
  }
  return files;
}

// The tokenizer's comes first, as `cinch data prepare` ends documents with that.
void choose_eos(const std::optional<io::Tokenizer>& tokenizer, const io::HfFiles& files, int64_t vocab,
                ResolvedSettings& settings) {
  std::vector<int32_t> ids = io::end_ids(files);
  if (tokenizer && tokenizer->eos()) ids = {*tokenizer->eos()};
  std::erase_if(ids, [&](int32_t id) { return id >= vocab; });
  if (!ids.empty() && !settings.find("data.eos")) settings.set("data.eos", std::to_string(ids.front()));
}

// A long context may be more than one pass can take, which must not keep the model out.
model::ModelSettings fit_context(ForeignConfig& config, ResolvedSettings& settings) {
  const int64_t whole = std::stoll(*settings.find("data.sequence"));
  for (int64_t context = whole;; context /= 2) {
    settings.set("data.sequence", std::to_string(context));
    try {
      model::ModelSettings model = checked_model(settings, config);
      if (context < whole)
        config.note("max_position_embeddings", fmt::format("one pass takes only {} tokens", context));
      return model;
    } catch (const InputError&) {
      if (context <= 1) throw;
    }
  }
}

// A folder says nothing of how to train, so this is only a cautious start.
void add_recipe(const fs::path& output, ResolvedSettings& settings) {
  settings.set("train.steps", "1000");
  settings.set("train.batch", "8");
  settings.set("optimizer.lr", "2.0e-5");
  settings.set("optimizer.betas", "[0.9, 0.95]");
  settings.set("optimizer.schedule.kind", "cosine");
  settings.set("optimizer.schedule.warmup", "20");
  settings.set("output", quote_yaml(fmt::format("runs/{}-continued", (output / "").parent_path().filename().string())));
}

void import_folder(const ImportRequest& request) {
  const fs::path source = request.source;
  if (!io::is_present(source / "config.json")) {
    throw InputError("{} holds no config.json; name the folder of a Hugging Face model", request.source);
  }
  if (request.output.empty())
    throw InputError("name a new folder for the model: cinch import {} FOLDER", request.source);
  if (request.gpus != 0) throw InputError("--gpus is for lm-engine's files; leave it out");
  ForeignConfig config(source / "config.json");
  ResolvedSettings settings = from_hugging_face(config);
  const model::ModelSettings model = fit_context(config, settings);
  const std::vector<TensorShape> tensors = model::tensors_of(model);
  const HubWeights weights(source, family_in(config), model);
  const std::optional<io::Tokenizer> tokenizer = read_tokenizer(source, model.vocab, config);
  const bool has_tokenizer = tokenizer && !tokenizer->is_bytes();
  const io::HfFiles kept = files_to_keep(source, has_tokenizer, config);
  choose_eos(tokenizer, kept, model.vocab, settings);
  settings.set("data.context", *settings.find("data.sequence"));

  io::AtomicFolder folder(request.output, io::AtomicFolder::Place::Anywhere);
  settings.set("model.init_from", "weights.safetensors");
  io::write_safetensors(folder.partial() / "weights.safetensors", tensors, std::bind_front(&HubWeights::read, &weights),
                        weights.all_bf16() ? io::StoredAs::BF16 : io::StoredAs::F32, train::weights_metadata(model),
                        stderr);
  io::write_hf_files(kept, folder.partial() / train::kHfFolder);
  if (has_tokenizer) {
    tokenizer->save(folder.partial() / "tokenizer");
    settings.set("data.tokenizer", "tokenizer");
  }
  add_recipe(request.output, settings);
  io::write_atomically(
      folder.partial() / "config.yaml",
      "# An imported model. It needs data.train=TOKENS; `train` and `optimizer` are cinch's suggestion.\n" +
          settings.yaml());
  folder.commit();
  fmt::print(stderr, "wrote a model of {} to {}\n", counted(io::count_values(tensors), "parameter"), request.output);
  list_left_behind(config);
}

}  // namespace

void import_command(const ImportRequest& request) {
  let_writes_fail();
  if (!io::is_present(request.source)) {
    throw InputError(
        "{} does not exist; name a YAML file or a folder. `hf download NAME --local-dir FOLDER` fetches a "
        "model from the Hub",
        request.source);
  }
  if (io::is_folder(request.source)) return import_folder(request);
  const fs::path extension = fs::path(request.source).extension();
  if (extension == ".safetensors" || extension == ".bin" || extension == ".pt" || extension == ".gguf") {
    throw InputError(
        "{} holds weights, which need their settings; name a Hugging Face folder with config.json and safetensors, or "
        "give weights that cinch exported to model.init_from",
        request.source);
  }
  import_settings(request);
}

}  // namespace cinch::tools::convert
