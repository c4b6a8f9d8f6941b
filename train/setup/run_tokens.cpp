#include "train/setup/run_tokens.h"

#include <algorithm>
#include <charconv>

#include "core/error.h"
#include "io/file/atomic_output.h"
#include "train/setup/resume.h"

namespace cinch::train {
namespace {

namespace fs = io::fs;

bool is_of_import(const fs::path& weights) {
  return weights.filename() == "weights.safetensors" && io::is_present(weights.parent_path() / "config.yaml");
}

bool is_of_hf_folder(const fs::path& weights) {
  return weights.filename() == "model.safetensors" && io::is_present(weights.parent_path() / "config.json");
}

// What a model that is trained further has learnt already.
struct Inherited {
  int64_t context = 0;
  std::optional<int32_t> bos;
};

Inherited stated_in(const io::Metadata& metadata, int64_t vocab) {
  const auto number = [&](const char* key, Range range) -> std::optional<int32_t> {
    const std::string text = metadata.contains(key) ? metadata.at(key) : "";
    int32_t value = -1;
    std::from_chars(text.data(), text.data() + text.size(), value);
    return range.contains(value) ? std::optional(value) : std::nullopt;
  };
  return {number("data.context", {1, io::kLongestSequence + 1}).value_or(0), number("data.bos", {0, vocab})};
}

Inherited inherited(const RunSettings& run, const io::Tokenizer& tokenizer, const io::CheckpointReader* parent) {
  const fs::path folder = run.model.init_from.parent_path();
  if (parent == nullptr && is_of_hf_folder(run.model.init_from)) {
    return {std::min(io::stated_context(io::read_config_files(folder)), io::kLongestSequence), tokenizer.bos()};
  }
  if (parent == nullptr && run.model.init_from.empty()) return {};
  if (parent == nullptr && !is_of_import(run.model.init_from)) {
    return io::naming("model.init_from", [&] {
      return stated_in(io::SafetensorsReader(run.model.init_from).metadata(), run.model.vocab);
    });
  }
  const SettingsNode tree = parent != nullptr ? settings_in(*parent) : load_settings(folder / "config.yaml", {});
  const io::DataSettings data = data_settings_in(tree, run.model.vocab);
  return {std::max(data.context, data.sequence), parent != nullptr || data.names_bos ? data.bos : tokenizer.bos()};
}

bool has_index(std::span<const io::TokenStream> streams) {
  return std::ranges::any_of(streams, [](const io::TokenStream& stream) {
    return std::ranges::any_of(stream.file_ranges(), [](const auto& piece) { return piece.file->layout().is_indexed; });
  });
}

}  // namespace

io::HfFiles find_hf_files(const fs::path& checkpoint, const fs::path& init_from) {
  if (const std::optional<fs::path> run = checkpoint.empty() ? std::nullopt : io::run_of(checkpoint)) {
    return io::read_hf_files(*run / kHfFolder);
  }
  if (is_of_hf_folder(init_from)) return io::read_hf_files(init_from.parent_path());
  return is_of_import(init_from) ? io::read_hf_files(init_from.parent_path() / kHfFolder) : io::HfFiles();
}

void keep_hf_files(const io::HfFiles& files, const fs::path& run) {
  if (io::read_hf_files(run / kHfFolder) == files) return;
  // Any that are there are those of a job that never saved.
  io::remove_folder(run / kHfFolder);
  if (files.empty()) return;
  io::AtomicFolder folder(run / kHfFolder, io::AtomicFolder::Place::InRun);
  io::write_hf_files(files, folder.partial());
  folder.commit();
}

bool starts_documents(std::span<const io::TokenStream> streams, int32_t id, std::optional<int32_t> eos) {
  constexpr int64_t kSample = 1 << 18;
  return std::ranges::any_of(streams, [&](const io::TokenStream& stream) {
    // Where one id does both, only the first document tells.
    std::vector<int32_t> ids(std::min(stream.size(), id == eos ? 1 : kSample));
    stream.read(0, ids);
    return std::ranges::any_of(ids, [&](int32_t found) { return found == id || found == ~id; });
  });
}

io::Metadata token_metadata(const io::DataSettings& data) {
  io::Metadata metadata{{"data.context", std::to_string(std::max(data.context, data.sequence))}};
  if (data.bos) metadata["data.bos"] = std::to_string(*data.bos);
  return metadata;
}

void record_tokens(RunSettings& run, const io::Tokenizer& tokenizer, const io::Dataset& data,
                   const io::CheckpointReader* parent, bool resumes) {
  const auto record = [&](const char* key, const std::string& value) {
    if (run.resolved.find(key)) return;
    run.resolved.set(key, value);
    mark_as_planned(key, run.resolved);
  };
  auto [context, bos] = inherited(run, tokenizer, parent);
  if (context > run.data.sequence) record("data.context", std::to_string(context));
  if (!bos && tokenizer.bos() && starts_documents(data.sources(), *tokenizer.bos(), run.data.eos)) {
    bos = tokenizer.bos();
  }
  if (bos || tokenizer.bos()) record("data.bos", bos ? std::to_string(*bos) : "none");
  if (!run.data.documents && !run.data.valid_documents) return;
  const bool is_indexed = has_index(data.sources()) || has_index(data.valid().parts());
  if (resumes && run.data.documents && !is_indexed && !run.resolved.find("data.boundaries")) {
    throw InputError(
        "cannot resume {}: it found its documents by the index of data.train, which now has none; name the .bin and "
        ".idx files again, or branch with train.resume_from",
        run.loop.output.string());
  }
  record("data.boundaries", is_indexed ? "index" : "eos");
}

}  // namespace cinch::train
