#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace cinch {

// Settings as they were written, before any component has given them a meaning.
struct SettingsNode {
  enum class Kind { Null, Scalar, List, Map };

  Kind kind = Kind::Map;
  std::string key;   // Within its map.
  std::string text;  // Of a scalar.
  std::vector<SettingsNode> children;
  std::string origin;            // "run.yaml:12" or "command line"
  std::filesystem::path folder;  // What an input path in it is relative to.
  int layer = 0;                 // Grows from a preset, through the files that extend it, to the last override.

  // The descendant at a dotted key, if there is one.
  const SettingsNode* find(std::string_view dotted_key) const;
};

// Parses one YAML document that `name` stands for in messages.
SettingsNode parse_settings(const std::string& yaml, const std::string& name);

// The file of that name, or else the preset in the folder `presets`, or else the config.yaml in a folder of that name.
std::filesystem::path find_settings(const std::string& name, const std::filesystem::path& presets);
// Reads that, on top of whatever it extends.
SettingsNode load_settings(const std::string& file_or_preset, const std::filesystem::path& presets);

// Applies `dotted.key=value` words in order. A value replaces what was there; null removes it.
void apply_overrides(SettingsNode& root, std::span<const std::string> overrides);

// Replaces a leading "~/" as a shell would.
std::filesystem::path expand_home(const std::string& path);

}  // namespace cinch
