#include "tools/convert/export.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/error.h"
#include "core/output.h"
#include "core/text.h"
#include "io/file/atomic_output.h"
#include "model/model.h"
#include "tools/convert/export_config.h"
#include "tools/convert/export_family.h"
#include "train/setup/initial_weights.h"
#include "train/setup/run_tokens.h"

namespace cinch::tools::convert {
namespace {

namespace fs = io::fs;

io::HfFiles modeling_files() {
  return {
#include "modeling_files.inc"
  };
}

std::string of_step(const inference::StoredModel& stored) {
  return stored.step() ? fmt::format(" of step {}", *stored.step()) : "";
}

void export_file(const ExportRequest& request) {
  if (io::is_folder(request.output)) {
    throw InputError("cannot export to {}, a folder; a name that ends in .safetensors is a file's", request.output);
  }
  if (!request.tokenizer.empty() || request.context != 0 || request.shard_bytes != ExportRequest().shard_bytes) {
    throw InputError("{} is one file of weights; for --tokenizer, --context and --shard-size, name a folder",
                     request.output);
  }
  io::check_parent(request.output);
  io::check_replaceable("cannot export to", request.output, R"("by":"cinch export FILE")");
  inference::StoredModel stored(request.run);
  io::Metadata metadata = train::weights_metadata(stored.model());
  metadata.merge(train::token_metadata(stored.data()));
  metadata["by"] = "cinch export FILE";  // The keys are sorted, so it starts the header.
  io::write_safetensors(request.output, stored.tensors(), std::bind_front(&inference::StoredModel::read, &stored),
                        request.dtype, metadata, stderr);
  fmt::print(stderr, "wrote {}{} to {}\n", counted(std::ssize(stored.tensors()), "tensor"), of_step(stored),
             request.output);
}

std::optional<io::Tokenizer> choose_tokenizer(const ExportRequest& request, const inference::StoredModel& stored) {
  // One that cinch could not read, or that is bytes, is among the files of the import.
  const auto is_tokenizer = [](const auto& file) { return !file.first.ends_with("config.json"); };
  const bool is_named = !request.tokenizer.empty() || !stored.data().tokenizer.empty();
  if (!is_named && std::ranges::any_of(stored.hf_files(), is_tokenizer)) return std::nullopt;
  if (request.tokenizer.empty() && !stored.has_tokenizer()) {
    fmt::print(stderr, "warning: {} names no tokenizer, so the folder holds none; --tokenizer adds one\n", request.run);
    return std::nullopt;
  }
  io::Tokenizer tokenizer = stored.tokenizer(request.tokenizer);
  if (stored.model().vocab - tokenizer.size() > kMostUnusedIds) {
    fmt::print(stderr,
               "warning: the tokenizer has only {} of the model's {}; is it the one that it was trained with?\n",
               with_commas(tokenizer.size()), counted(stored.model().vocab, "id"));
  }
  return tokenizer;
}

// In order. A tensor that is larger than a shard has one to itself.
std::vector<std::vector<TensorShape>> into_shards(const std::vector<TensorShape>& tensors, int64_t most_values) {
  std::vector<std::vector<TensorShape>> shards;
  int64_t values = 0;
  for (const TensorShape& tensor : tensors) {
    values += tensor.whole().size();
    if (shards.empty() || values > most_values) {
      shards.emplace_back();
      values = tensor.whole().size();
    }
    shards.back().push_back(tensor);
  }
  return shards;
}

void write_weights(const fs::path& folder, inference::StoredModel& stored, const Family& family,
                   const ExportRequest& request) {
  std::vector<TensorShape> tensors;
  std::map<std::string, Parameter> parameters;  // By the name that is written.
  for (const Parameter& parameter : model::list_parameters(model::build_units(stored.model(), {}))) {
    tensors.push_back({family.their_name(parameter.shape.name), parameter.shape.dims});
    parameters[tensors.back().name] = parameter;
  }
  const auto fill = [&](const TensorShape& tensor, const Box& box, std::span<float> values) {
    const Parameter& parameter = parameters.at(tensor.name);
    stored.read(parameter.shape, box, values);
    const double factor = folded_factor(stored.model(), family, parameter.role);
    for (float& value : values) value = static_cast<float>(value * factor);
  };
  const io::Metadata metadata = train::weights_metadata(as_written(stored.model(), family));
  const int64_t value_bytes = request.dtype == io::StoredAs::F32 ? 4 : 2;
  const auto shards = into_shards(tensors, request.shard_bytes / value_bytes);
  nlohmann::json index{{"metadata", {{"total_size", value_bytes * io::count_values(tensors)}}}};
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string name = shards.size() == 1 ? "model.safetensors"
                                                : fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, shards.size());
    io::write_safetensors(folder / name, shards[i], fill, request.dtype, metadata, stderr);
    for (const TensorShape& tensor : shards[i]) index["weight_map"][tensor.name] = name;
  }
  if (shards.size() > 1) io::write_atomically(folder / "model.safetensors.index.json", index.dump(2) + "\n");
}

void export_folder(const ExportRequest& request) {
  inference::StoredModel stored(request.run);
  io::AtomicFolder folder(request.output, io::AtomicFolder::Place::Anywhere);
  const std::optional<io::Tokenizer> tokenizer = choose_tokenizer(request, stored);
  const io::TokenSpec tokens = stored.tokens(tokenizer.value_or(io::Tokenizer()), stored.data());
  const ExportedConfig config = config_of(stored, tokens.context, request.context);
  const bool is_own = config.family == &own_family();
  write_weights(folder.partial(), stored, *config.family, request);
  if (is_own) io::write_hf_files(modeling_files(), folder.partial());
  write_configs(folder.partial(), stored, tokens, tokenizer.has_value(), config, request.dtype);
  folder.commit();
  fmt::print(stderr, "wrote the model{} to {}, {}\n", of_step(stored), request.output,
             is_own ? "with its modelling files; load it with trust_remote_code=True"
                    : "as a plain " + config.family->class_name);
}

}  // namespace

void export_command(const ExportRequest& request) {
  let_writes_fail();
  const fs::path output = request.output;
  if (output.extension() == ".safetensors") return export_file(request);
  const std::set<fs::path> other_formats{".bin",  ".ckpt", ".gguf", ".h5",        ".npz",
                                         ".onnx", ".pt",   ".pth",  ".safetensor"};
  if (!io::is_folder(output) && (io::is_present(output) || other_formats.contains(output.extension()))) {
    throw InputError("cannot export to {}; name a file that ends in .safetensors, or a new folder", request.output);
  }
  export_folder(request);
}

}  // namespace cinch::tools::convert
