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
#include "tools/convert/hf_weights.h"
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
  if (!request.tokenizer.empty() || request.context != 0) {
    throw InputError("{} holds only weights; for --tokenizer and --context, name a folder", request.output);
  }
  io::check_parent(request.output);
  io::check_replaceable("cannot export to", request.output, R"("by":"cinch export FILE")");
  inference::StoredModel stored(request.run);
  io::Metadata metadata = train::weights_metadata(stored.model(), stored.model_keys());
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

void export_folder(const ExportRequest& request) {
  inference::StoredModel stored(request.run);
  const HfFamily family = family_of(stored);
  const bool llama = family.type != ModelType::Cinch;
  io::AtomicFolder folder(request.output, io::AtomicFolder::Place::Anywhere);
  const std::optional<io::Tokenizer> tokenizer = choose_tokenizer(request, stored);
  std::vector<TensorShape> tensors;
  std::map<std::string, Parameter> parameters;  // By the name that is written.
  for (const Parameter& parameter : model::list_parameters(model::build_units(stored.model(), {}))) {
    TensorShape& tensor = tensors.emplace_back(parameter.shape);
    if (family.type == ModelType::Mixtral) tensor.name = mixtral_name(tensor.name);
    parameters[tensor.name] = parameter;
  }
  const auto fill = [&](const TensorShape& tensor, const Box& box, std::span<float> values) {
    const Parameter& parameter = parameters.at(tensor.name);
    stored.read(parameter.shape, box, values);
    const double factor = llama ? llama_factor(stored.model(), parameter.role) : 1;
    for (float& value : values) value = static_cast<float>(value * factor);
  };
  model::ModelSettings written = stored.model();
  if (llama) written.scaling = {};  // The multipliers are folded into the weights.
  io::write_safetensors(folder.partial() / "model.safetensors", tensors, fill, request.dtype,
                        train::weights_metadata(written, stored.model_keys()), stderr);
  if (!llama) io::write_hf_files(modeling_files(), folder.partial());
  write_configs(folder.partial(), stored, tokenizer, request.context, request.dtype);
  folder.commit();
  fmt::print(stderr, "wrote the model{} to {}, {}\n", of_step(stored), request.output,
             llama ? fmt::format("as a plain {}", family.class_name)
                   : "with its modelling file; load it with trust_remote_code=True");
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
