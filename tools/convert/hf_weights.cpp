#include "tools/convert/hf_weights.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/text.h"
#include "model/model.h"

namespace cinch::tools::convert {
namespace {

namespace fs = io::fs;

constexpr int64_t kMaxIndexBytes = 32 << 20;
constexpr const char* kHead = "lm_head.weight";
constexpr const char* kAdvice = "its config.json describes another model";

std::set<fs::path> shards_in(const fs::path& index) {
  const io::MappedFile file(index);
  if (file.size() > kMaxIndexBytes) throw InputError("{} is over 32 MiB, too large for an index", index.string());
  std::set<fs::path> shards;
  bool in_map = false;
  // Keeps nothing but the values in weight_map.
  const auto visit = [&](int depth, nlohmann::json::parse_event_t event, nlohmann::json& value) {
    if (depth == 1 && event == nlohmann::json::parse_event_t::key) in_map = value == "weight_map";
    if (depth > 16) throw InputError("{} may nest 16 deep at most", index.string());
    if (!in_map || depth != 2 || event != nlohmann::json::parse_event_t::value) return depth < 2 || in_map;
    const fs::path name = value.get<std::string>();
    if (name != name.filename()) {
      throw InputError("{} names the shard {}; shards must lie beside it", index.string(), printable(name.string()));
    }
    shards.insert(index.parent_path() / name);
    return false;
  };
  try {
    const nlohmann::json rest = nlohmann::json::parse(file.bytes(), visit);
  } catch (const nlohmann::json::exception& error) {
    throw InputError("{} is damaged: {}; download it again", index.string(), printable(error.what()));
  }
  if (shards.empty()) throw InputError("{} names no shard in a weight_map; download it again", index.string());
  return shards;
}

std::set<fs::path> weight_files(const fs::path& folder) {
  if (io::is_present(folder / "model.safetensors")) return {folder / "model.safetensors"};
  if (const fs::path index = folder / "model.safetensors.index.json"; io::is_present(index)) return shards_in(index);
  const bool pickled =
      io::is_present(folder / "pytorch_model.bin") || io::is_present(folder / "pytorch_model.bin.index.json");
  throw InputError("{} holds no model.safetensors or model.safetensors.index.json; {}", folder.string(),
                   pickled ? "its weights are pickled, so load it in `transformers` and save_pretrained() it again"
                           : "download the weights too");
}

std::string why_not(const std::string& name) {
  if (name.ends_with(".experts.down_proj") || name.ends_with(".experts.gate_up_proj")) {
    return "cinch reads a tensor per expert; save the model with save_original_format=True";
  }
  return kAdvice;
}

}  // namespace

HubWeights::HubWeights(const fs::path& folder, const Family& family, const model::ModelSettings& model)
    : folder_(folder) {
  for (const fs::path& file : weight_files(folder)) open(file, family);
  const std::vector<Parameter> wanted = model::list_parameters(model::build_units(model, {}));
  const TensorShape& embedding = std::ranges::find(wanted, Role::Embedding, &Parameter::role)->shape;
  std::set<std::string> names;
  for (const Parameter& parameter : wanted) names.insert(parameter.shape.name);
  for (const auto& [name, source] : sources_) {
    if (names.contains(name) || name == kHead || name.ends_with(".rotary_emb.inv_freq")) continue;
    throw InputError("cannot import {}: it holds {}, but {}", folder.string(), printable(source.name), why_not(name));
  }
  const bool has_tied_head = model.tie_embeddings && sources_.contains(kHead);
  // safetensors keeps one name of a shared tensor, and that may be the head's.
  if (has_tied_head) sources_.try_emplace(embedding.name, sources_.at(kHead));
  for (const Parameter& parameter : wanted) {
    const TensorShape& tensor = parameter.shape;
    const auto found = sources_.find(tensor.name);
    if (found == sources_.end())
      throw InputError("{} has no tensor {}; {}", folder.string(), family.their_name(tensor.name), kAdvice);
    const StoredTensor& source = found->second;
    source.file->expect({source.name, tensor.dims}, kAdvice);
    all_bf16_ &= source.file->entries().at(source.name).dtype == "BF16";
  }
  if (has_tied_head) check_tied_head(embedding);
}

void HubWeights::open(const fs::path& file, const Family& family) {
  const io::SafetensorsReader& reader = files_.emplace_back(file);
  for (const auto& [name, entry] : reader.entries()) {
    if (sources_.try_emplace(family.our_name(name), StoredTensor{&reader, name}).second) continue;
    throw InputError("{} holds {} twice; download it again", folder_.string(), printable(name));
  }
}

void HubWeights::check_tied_head(const TensorShape& embedding) const {
  const TensorShape head{kHead, embedding.dims};
  sources_.at(kHead).file->expect(head, kAdvice);
  std::vector<float> ours;
  std::vector<float> theirs;
  for (const Box& box : io::row_boxes(embedding)) {
    ours.resize(box.size());
    theirs.resize(box.size());
    read(embedding, box, ours);
    read(head, box, theirs);
    if (ours == theirs) continue;
    throw InputError(
        "{}: tie_word_embeddings is true, but {} differs from the embedding; set it to false in config.json",
        folder_.string(), kHead);
  }
}

void HubWeights::read(const TensorShape& tensor, const Box& box, std::span<float> values) const {
  const StoredTensor& source = sources_.at(tensor.name);
  source.file->read({source.name, tensor.dims}, box, values);
}

}  // namespace cinch::tools::convert
