#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include "core/settings.h"
#include "io/checkpoint/checkpoint.h"
#include "io/checkpoint/safetensors.h"
#include "io/data/data_settings.h"
#include "io/tokenizer/token_spec.h"
#include "model/settings.h"

namespace cinch::inference {

// A trained model to read from, without its data or optimizer. Every fault in it is an InputError.
class StoredModel {
 public:
  // A run (its newest checkpoint), one checkpoint, or a folder whose config.yaml has model.init_from, as `cinch import`
  // writes it.
  explicit StoredModel(const std::filesystem::path& path);

  // All sections as they were stored. Those of a checkpoint hold the layout and device of the job that saved it.
  const SettingsNode& settings() const { return settings_; }
  const model::ModelSettings& model() const { return model_; }
  // The keys under `model`, defaults included.
  const ResolvedSettings& model_keys() const { return model_keys_; }
  const io::DataSettings& data() const { return data_; }
  // The length of the sequences that this run trained on.
  int64_t sequence() const { return data_.sequence; }
  // Those of the Hugging Face folder that it descends from, if any.
  io::HfFiles hf_files() const;
  // Nothing for a model that was imported.
  std::optional<int64_t> step() const { return checkpoint_ ? std::optional(manifest()->position.step) : std::nullopt; }
  // Null, likewise.
  const io::Manifest* manifest() const { return checkpoint_ ? &checkpoint_->manifest() : nullptr; }

  const std::vector<TensorShape>& tensors() const { return tensors_; }
  // Fills packed `values`. It is fastest if a tensor's boxes come in the order of their first rows.
  void read(const TensorShape& tensor, const Box& box, std::span<float> values);

  // False for a model that saw only token files and names no tokenizer: its vocabulary is not one of bytes.
  bool has_tokenizer() const;
  // The one `named` by --tokenizer (a path, or "bytes"), or else the model's own. Refuses one with ids beyond the
  // vocabulary, and a model that has none.
  io::Tokenizer tokenizer(const std::filesystem::path& named = {}) const;
  // What its tokens mean. `data` is data(), or that with overrides.
  io::TokenSpec tokens(const io::Tokenizer& tokenizer, const io::DataSettings& data) const;

 private:
  void read_settings();
  std::optional<int32_t> start_token(const io::Tokenizer& tokenizer, const io::DataSettings& data) const;

  std::filesystem::path path_;
  SettingsNode settings_;
  model::ModelSettings model_;
  ResolvedSettings model_keys_;
  io::DataSettings data_;
  std::filesystem::path tokenizer_;  // Empty if the settings name none.
  std::vector<TensorShape> tensors_;
  // One of the two is open.
  std::optional<io::CheckpointReader> checkpoint_;
  std::optional<io::SafetensorsReader> weights_;
};

}  // namespace cinch::inference
