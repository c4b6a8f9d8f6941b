#include "train/setup/initial_weights.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "core/transformed.h"
#include "core/yaml.h"
#include "io/data/data_files.h"
#include "io/file/json.h"
#include "model/model.h"
#include "train/setup/resume.h"

namespace cinch::train {
namespace {

constexpr const char* kFormatKey = "cinch_weights_format";
constexpr int kFormat = 1;
constexpr const char* kChecksumKey = "model.init_checksum";

// To the precision that the kernels keep.
std::string number(double value) { return fmt::format("{}", static_cast<float>(value)); }

// Carrying and zeroing differ only where a layer, or the head, reads coordinates that the layer before it did not.
bool widens_again(const model::ModelSettings& model) {
  int64_t widest = model.width;
  int64_t before = model.width;
  for (const int64_t width : model.widths) {
    if (width > before && widest > before) return true;
    widest = std::max(widest, before = width);
  }
  return model.head_width() > before;
}

// What the config.json of a Hugging Face folder says of the weights beside it, in the terms of weights_metadata().
io::Metadata metadata_beside(const io::fs::path& weights) {
  const io::fs::path path = weights.parent_path() / "config.json";
  if (!io::is_present(path)) return {};
  const auto config = nlohmann::json::parse(io::MappedFile(path).bytes(), nullptr, false);
  if (!config.contains("model_type") || config["model_type"] == "cinch") return {};
  // What these say of each layer, only `cinch import` works out.
  for (const char* place : {"/rope_scaling/factor", "/rope_parameters/factor", "/no_rope_layers",
                            "/no_rope_layer_interval", "/attention_multiplier", "/use_sliding_window"}) {
    const nlohmann::json::json_pointer pointer(place);
    if (!config.contains(pointer) || config[pointer].is_null() || config[pointer] == false) continue;
    throw InputError(
        "the config.json beside {} has {}, which cinch takes only from an import; run `cinch import` on that folder",
        weights.string(), place + 1);
  }
  io::Metadata metadata;
  if (config.contains("norm_topk_prob")) metadata["model.moe.normalize"] = config["norm_topk_prob"].dump();
  for (const auto& [key, place] :
       std::initializer_list<std::pair<const char*, const char*>>{{"model.heads", "/num_attention_heads"},
                                                                  {"model.rope_theta", "/rope_theta"},
                                                                  {"model.rope_theta", "/rope_parameters/rope_theta"},
                                                                  {"model.norm_eps", "/rms_norm_eps"},
                                                                  {"model.moe.top_k", "/num_experts_per_tok"},
                                                                  {"model.window", "/sliding_window"}}) {
    const nlohmann::json::json_pointer pointer(place);
    if (config.contains(pointer) && config[pointer].is_number()) metadata[key] = number(config[pointer]);
  }
  if (config.contains("use_sliding_window")) metadata["model.window"] = "null";
  return metadata;
}

struct WeightsSource {
  io::fs::path file;     // Empty if the weights were drawn.
  int64_t checksum = 0;  // Zero if it is not known: the first release recorded none.
};

int64_t checksum_of(const io::SafetensorsReader& file) { return static_cast<int64_t>(file.digest() >> 1); }

WeightsSource new_source(const RunSettings& run) {
  if (run.model.init_from.empty()) return {};
  const io::SafetensorsReader file(run.model.init_from);
  check_weights_fit(file, run.model);
  return {file.path(), checksum_of(file)};
}

WeightsSource resumed_source(const RunSettings& run, const io::CheckpointReader& checkpoint) {
  Settings saved(settings_in(checkpoint), RunSettings::keys());
  WeightsSource before{saved.input_path("model.init_from"),
                       saved.integer(kChecksumKey, {.min = 0, .max = INT64_MAX}, 0)};
  const io::fs::path& now = run.model.init_from;
  // The checkpoint has all that the run needs.
  if (now.empty() || !io::is_reachable(now)) return before;
  if (!before.file.empty()) {
    if (before.checksum == 0 && (now == before.file || !io::is_reachable(before.file))) return before;
    if (before.checksum == 0) before.checksum = checksum_of(io::SafetensorsReader(before.file));
    if (before.checksum == checksum_of(io::SafetensorsReader(now))) return {now, before.checksum};
  }
  throw InputError(
      "{} holds other weights than {} began with, which were {}. To start from them, choose another `output`{}; to "
      "carry on, set model.init_from=null",
      now.string(), checkpoint.folder().string(),
      before.file.empty()  ? "its own"
      : before.file == now ? "in that file then"
                           : "those of " + before.file.string(),
      run.loop.resume_from.empty() ? "" : " and set train.resume_from=null");
}

}  // namespace

io::Metadata weights_metadata(const model::ModelSettings& model) {
  const model::Scaling& scaling = model.scaling;
  io::Metadata metadata{{kFormatKey, std::to_string(kFormat)},
                        {"model.activation", model.activation},
                        {"model.residual", model.residual},
                        {"model.norm_eps", number(model.norm_eps)},
                        {"model.skip", number(model.skip)},
                        {"model.moe.top_k", std::to_string(model.top_k)},
                        {"model.window", std::ranges::max(model.windows) > 0 ? one_or_list(model.windows) : "null"},
                        {"model.scaling.width_mult", number(scaling.width_mult)},
                        {"model.scaling.embedding_mult", number(scaling.embedding_mult)},
                        {"model.scaling.residual_mult", number(scaling.residual_mult)}};
  if (model.has_attention()) {
    metadata["model.heads"] = one_or_list(model.heads);
    metadata["model.kv_heads"] = one_or_list(model.kv_heads);
    metadata["model.head_size"] = one_or_list(model.head_sizes);
    metadata["model.rope_theta"] =
        one_or_list(transformed(model.ropes, [](const model::Rope& rope) { return number(rope.theta); }));
    metadata["model.rope"] = one_or_list(transformed(model.ropes, &model::Rope::description));
    metadata["model.multipliers.attention"] = number(scaling.attention_mult);
    // Kinds that are named together scale attention alike. Their other multipliers are recorded above.
    metadata["model.scaling.kind"] = scaling.kind == model::Scaling::Kind::Mup ? "mup"
                                     : scaling.is_depth_mup()                  ? "depth_mup or completep"
                                                                               : "standard or sliding";
  }
  if (model.experts > 0) metadata["model.moe.normalize"] = model.normalizes_top_k ? "true" : "false";
  if (widens_again(model)) {
    metadata["model.expand"] = Keys{"carry", "zero", "project", "project_all"}.at(static_cast<size_t>(model.expand));
  }
  if (model.residual == "block_attnres") metadata["model.residual.block"] = std::to_string(model.block);
  if (model.residual == "hc") metadata["model.residual.sum_before_norm"] = model.sums_before_norm ? "true" : "false";
  return metadata;
}

void check_weights_fit(const io::SafetensorsReader& file, const model::ModelSettings& model) {
  file.expect(model::tensors_of(model));
  const bool is_ours = file.metadata().contains(kFormatKey);
  io::Metadata stored = is_ours ? file.metadata() : metadata_beside(file.path());
  // Files from before these options lack them.
  if (is_ours)
    stored.insert({{"model.rope", "plain"}, {"model.multipliers.attention", "1"}, {"model.moe.normalize", "true"}});
  if (is_ours && stored.at(kFormatKey) != std::to_string(kFormat)) {
    throw InputError("{} was written by a newer cinch; use that one", file.path().string());
  }
  std::vector<Difference> changes;
  for (const auto& [key, value] : weights_metadata(model)) {
    const auto found = stored.find(key);
    if (found == stored.end() || found->second == value) continue;
    changes.push_back({key, fmt::format("was {}, now {}", printable(found->second), value)});
  }
  if (changes.empty()) return;
  throw InputError("{} holds the weights of a model that computes something else:{}\n{}{}", file.path().string(),
                   as_lines(changes),
                   is_ours ? "Restore these settings." : "`cinch import` writes the settings of that folder.",
                   std::ranges::none_of(changes, [](const Difference& change) { return is_of_context(change.key); })
                       ? ""
                       : " To change RoPE or the window on purpose, branch from a run with train.resume_from, or edit "
                         "config.json and import again.");
}

void settle_initial_weights(RunSettings& run, const io::CheckpointReader* checkpoint) {
  const WeightsSource source = io::naming(
      "model.init_from", [&] { return checkpoint != nullptr ? resumed_source(run, *checkpoint) : new_source(run); });
  if (!source.file.empty()) {
    run.resolved.set("model.init_from", quote_yaml(source.file));
    run.resolved.set(kChecksumKey, std::to_string(source.checksum));
  } else if (!run.model.init_from.empty()) {
    run.resolved.set("model.init_from", "null");
  }
}

}  // namespace cinch::train
