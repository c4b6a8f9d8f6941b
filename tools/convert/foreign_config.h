#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/settings.h"
#include "model/settings.h"

namespace cinch::tools::convert {

// Another tool's YAML or JSON file, by dotted key; the items of a list are its keys 0, 1, .... A null is as if left
// out. It remembers which keys were asked for, so that the rest can be listed. A read with no fallback demands the key.
class ForeignConfig {
 public:
  explicit ForeignConfig(const std::filesystem::path& file);
  // With this content.
  ForeignConfig(std::filesystem::path file, const std::string& text);

  const std::filesystem::path& file() const { return file_; }
  // Whether the key, or any under it, is given.
  bool has(const std::string& key) const;
  // For the few keys whose null does not mean the default.
  bool is_null(const std::string& key) const { return nulls_.contains(key); }
  // Gives a key that is left out this value, if that is not empty. A null stays one.
  void assume(const std::string& key, const std::string& value);
  // Those directly under a key, each in full.
  Keys keys_under(const std::string& key) const;

  std::string text(const std::string& key, const std::optional<std::string>& fallback = std::nullopt);
  int64_t integer(const std::string& key, std::optional<int64_t> fallback = std::nullopt);
  double real(const std::string& key, std::optional<double> fallback = std::nullopt);
  bool flag(const std::string& key, bool fallback);
  // For keys that have no bearing on the model or its training, with all under them.
  void ignore(const std::string& prefix, const Keys& names);
  // The same for a key that has this value, or none.
  void ignore_if(const std::string& key, const std::string& value);

  // Replaces ${name} in every value with that of `section`.name.
  void substitute(const std::string& section);
  // Refuses a list whose items differ, and leaves only the first to be read.
  void collapse(const std::string& list, const std::string& reason);

  // Records an obstacle. check() then throws one InputError that lists them all.
  void refuse(const std::string& key, const std::string& reason);
  // The same unless the key has `value`. Left out, it has `fallback`, or else `value`.
  void require(const std::string& key, const std::string& value, const std::string& reason,
               const std::string& fallback = "");
  void check() const;

  // Records something that is not carried over as it stands.
  void note(const std::string& key, const std::string& remark);
  // Those notes, and every key that nothing asked for.
  std::vector<std::string> left_behind() const;

 private:
  struct Value {
    std::string key, text, origin;
    bool asked = false;
  };

  void flatten(const SettingsNode& node, const std::string& key);
  const Value* take(const std::string& key, bool required);
  std::string show(const std::string& key);

  std::filesystem::path file_;
  std::vector<Value> values_;
  std::set<std::string> nulls_;
  std::vector<std::string> obstacles_;
  std::vector<std::string> notes_;
};

// Checks settings that were made from `config` as `cinch plan` would, and returns their model.
model::ModelSettings checked_model(const ResolvedSettings& settings, const ForeignConfig& config);

// lm_engine.cpp: the settings of a pretraining file of the variable-width paper's code, for a job of so many GPUs (zero
// if unknown).
ResolvedSettings from_lm_engine(ForeignConfig& config, int gpus);

}  // namespace cinch::tools::convert
