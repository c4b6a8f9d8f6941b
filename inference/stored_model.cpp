#include "inference/stored_model.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "io/data/dataset.h"
#include "io/run/run_directory.h"
#include "model/model.h"
#include "train/setup/initial_weights.h"
#include "train/setup/resume.h"
#include "train/setup/run_data.h"
#include "train/setup/run_tokenizer.h"
#include "train/setup/run_tokens.h"

namespace cinch::inference {
namespace {

namespace fs = io::fs;

// A run that has yet to save has a config.yaml too, and its initial weights must not pass for trained ones.
bool is_imported(const fs::path& path) {
  return io::is_present(path / "config.yaml") && !io::is_present(path / "plan.json") &&
         !io::is_present(path / "checkpoints") && !io::is_present(path / io::kManifestName);
}

}  // namespace

StoredModel::StoredModel(const fs::path& path) : path_(path) {
  if (is_imported(path)) {
    settings_ = load_settings(path / "config.yaml", {});
    if (settings_.find("model.init_from") == nullptr) {
      throw InputError("{} holds no checkpoint, and its config.yaml has no model.init_from; name a run that has saved",
                       path.string());
    }
    read_settings();
    train::check_weights_fit(weights_.emplace(model_.init_from), model_);
    return;
  }
  if (io::is_present(path / "config.json") && io::list_checkpoints(path).empty()) {
    throw InputError("{0} is a Hugging Face folder; convert it first, with `cinch import {0} FOLDER`", path.string());
  }
  const io::Pin pin = io::pin_checkpoint(path);
  const fs::path& folder = pin.folder();
  io::with_way_out(folder, [&] {
    settings_ = train::settings_in(checkpoint_.emplace(folder));
    read_settings();
    const std::vector<TensorShape>& saved = checkpoint_->manifest().tensors;
    if (!std::is_permutation(saved.begin(), saved.end(), tensors_.begin(), tensors_.end())) {
      throw InputError("cannot load the checkpoint {}: its tensors are not those of its settings", folder.string());
    }
  });
  // The run's own copy outlives the file that it was made from.
  const std::optional<fs::path> run = io::run_of(folder);
  if (run && !tokenizer_.empty() && io::is_folder(*run / train::kTokenizerFolder))
    tokenizer_ = *run / train::kTokenizerFolder;
}

void StoredModel::read_settings() {
  Settings settings(settings_, train::RunSettings::keys());
  model_ = model::ModelSettings::read(settings);
  model_keys_ = settings.resolved();
  tensors_ = model::tensors_of(model_);
  data_ = train::data_settings_in(settings_, model_.vocab);
  tokenizer_ = data_.tokenizer;
}

void StoredModel::read(const TensorShape& tensor, const Box& box, std::span<float> values) {
  if (weights_) return weights_->read(tensor, box, values);
  io::with_way_out(checkpoint_->folder(), [&] { checkpoint_->read(io::kWeightsState, tensor.name, box, values); });
}

bool StoredModel::has_tokenizer() const {
  return !tokenizer_.empty() || train::kByteVocabularies.contains(model_.vocab);
}

io::Tokenizer StoredModel::tokenizer(const fs::path& named) const {
  if (named.empty() && !has_tokenizer()) {
    throw InputError("{} names no tokenizer for its {}; pass --tokenizer with a file, a folder or `bytes`",
                     path_.string(), counted(model_.vocab, "token"));
  }
  if (named.empty() && !tokenizer_.empty() && !io::is_present(tokenizer_)) {
    throw InputError("the tokenizer of {}, {}, is gone; pass --tokenizer with a copy", path_.string(),
                     tokenizer_.string());
  }
  const fs::path& file = named.empty() ? tokenizer_ : named;
  io::Tokenizer found = file.empty() || file == "bytes" ? io::Tokenizer() : io::Tokenizer(file);
  if (found.size() > model_.vocab) {
    throw InputError("the tokenizer {} has {}, but model.vocab of {} is {}; name the one that it was trained with",
                     file.string(), counted(found.size(), "id"), path_.string(), with_commas(model_.vocab));
  }
  return found;
}

io::HfFiles StoredModel::hf_files() const {
  return checkpoint_ ? train::find_hf_files(checkpoint_->folder(), model_.init_from)
                     : io::read_hf_files(path_ / train::kHfFolder);
}

// A run that named no tokenizer has recorded no start token. Its data still tells, and without that none is assumed.
std::optional<int32_t> StoredModel::start_token(const io::Tokenizer& tokenizer, const io::DataSettings& data) const {
  if (data.names_bos) return data.bos;
  if (!checkpoint_ || !tokenizer.bos()) return tokenizer.bos();
  try {
    io::DataSettings own = data_;
    train::keep_data_rules(own, checkpoint_->manifest());
    const io::Dataset trained(own, model_.vocab, 0);
    const bool has_seen_it =
        train::starts_documents(trained.sources(), *tokenizer.bos(), train::end_of_document(data, tokenizer));
    return has_seen_it ? tokenizer.bos() : std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

io::TokenSpec StoredModel::tokens(const io::Tokenizer& tokenizer, const io::DataSettings& data) const {
  io::TokenSpec tokens{.tokenizer = tokenizer,
                       .bos = start_token(tokenizer, data),
                       .eos = train::end_of_document(data, tokenizer),
                       .context = std::max(data.context, data.sequence),
                       .cuts_at_eos = data.documents && data.cuts_at_eos};
  const auto add_stop = [&](std::optional<int32_t> id) {
    if (id && id < model_.vocab && !tokens.stops_at(*id)) tokens.stops.push_back(*id);
  };
  add_stop(tokens.eos);
  add_stop(tokenizer.eos());
  for (const int32_t id : tokenizer.stops()) add_stop(id);
  for (const int32_t id : io::end_ids(hf_files())) add_stop(id);
  return tokens;
}

}  // namespace cinch::inference
