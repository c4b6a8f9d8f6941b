#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/settings_tree.h"

namespace cinch {

using Keys = std::vector<std::string>;

// The settings in force, defaults included: dotted keys and their values as canonical YAML.
class ResolvedSettings {
 public:
  using Entry = std::pair<std::string, std::string>;

  void set(const std::string& key, const std::string& value);
  std::optional<std::string> find(const std::string& key) const;
  const std::vector<Entry>& entries() const { return entries_; }
  // A document that reads back to the same settings.
  std::string yaml() const;

 private:
  std::vector<Entry> entries_;
};

struct IntegerLimits {
  int64_t min = 1;
  int64_t max = std::numeric_limits<int32_t>::max();
};

struct RealLimits {
  double min = 0;
  double max = 1e30;  // Keeps every setting finite in f32.
  bool exclude_min = false;
  bool exclude_max = false;
};
inline constexpr RealLimits kPositive{.exclude_min = true};
inline constexpr RealLimits kNonNegative{};
inline constexpr RealLimits kBelowOne{.max = 1, .exclude_max = true};

// Typed, checked access to a settings tree, by dotted key. Each component reads its own keys; a read with no
// fallback demands the key. Every value that is returned is recorded in resolved().
class Settings {
 public:
  // Refuses any key of `tree` that is not among `known`, before a misspelt one can be reported as missing.
  Settings(SettingsNode tree, Keys known);

  bool has(const std::string& key) const { return tree_.find(key) != nullptr; }
  bool is(const std::string& key, const std::string& text) const { return has(key) && tree_.find(key)->text == text; }
  bool is_list(const std::string& key) const;
  // Whether it is a number above 0 and below 1.
  bool is_fraction(const std::string& key) const;

  int64_t integer(const std::string& key, IntegerLimits limits, std::optional<int64_t> fallback = std::nullopt);
  // Nothing for `word`, which is also the default if there is no fallback.
  std::optional<int64_t> integer_or(const std::string& word, const std::string& key, IntegerLimits limits,
                                    std::optional<int64_t> fallback = std::nullopt);
  // A whole number that may have a suffix, as in 1.28k or 100B.
  int64_t count(const std::string& key, IntegerLimits limits);
  double real(const std::string& key, RealLimits limits, std::optional<double> fallback = std::nullopt);
  bool flag(const std::string& key, bool fallback, const std::string& other_forms = "");
  // One of `options`; the first is the default. A refusal lists them, followed by `other_forms`.
  std::string choice(const std::string& key, const std::vector<std::string>& options,
                     const std::string& other_forms = "");
  // The same for a key that is one word, or a map with that word as its `kind`. However it was written, it is recorded
  // as a map only for the options `with_keys`.
  std::string kind(const std::string& key, const Keys& options, const Keys& with_keys);
  // One of `options` for each item of a list.
  std::vector<std::string> choices(const std::string& key, const std::vector<std::string>& options);
  // One word or a list of them, empty if not given. They are recorded as `canonical` makes them.
  Keys words(const std::string& key, const std::function<std::string(const SettingsNode&)>& canonical = {});
  std::vector<int64_t> integers(const std::string& key, IntegerLimits limits);
  std::vector<double> reals(const std::string& key, RealLimits limits,
                            std::optional<std::vector<double>> fallback = std::nullopt);
  // A map whose names are the user's, empty if not given. The names of nested maps are joined by dots.
  std::map<std::string, double> named_reals(const std::string& key, RealLimits limits);
  // Absolute paths, or empty if not given. An input is relative to its file, an output to the working directory.
  std::filesystem::path input_path(const std::string& key);
  std::filesystem::path output_path(const std::string& key, const std::filesystem::path& fallback);

  // Throws an InputError: "origin: key = value: problem".
  [[noreturn]] void refuse(const std::string& key, const std::string& problem) const;

  // Refuses a key that was given but never read, unless a later file or override changed its section's kind.
  void check_all_read() const;

  const ResolvedSettings& resolved() const { return resolved_; }

 private:
  void check_known(const SettingsNode& map, const std::string& prefix) const;
  void check_read(const SettingsNode& map, const std::string& prefix) const;
  // Marks the key as read. Null if it is absent and not `required`.
  const SettingsNode* take(const std::string& key, bool required);
  const SettingsNode& as_list_node(const std::string& key, const SettingsNode& node) const;
  int64_t to_integer(const std::string& key, const SettingsNode& node, IntegerLimits limits) const;
  double to_real(const std::string& key, const SettingsNode& node, RealLimits limits) const;
  std::filesystem::path record_path(const std::string& key, const std::filesystem::path& path);
  const std::string& path_text(const std::string& key, const SettingsNode& node) const;

  SettingsNode tree_;
  Keys known_;
  std::set<std::string> read_;
  ResolvedSettings resolved_;
};

}  // namespace cinch
