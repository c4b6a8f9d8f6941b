#pragma once

#include <string>

#include "core/settings_tree.h"

namespace cinch {

// Parses one YAML document of any kind. Origins are "name:line", or `name` alone without `numbered_lines`.
// Refuses repeated keys, further documents, and trees beyond the limits of nesting and size.
SettingsNode parse_yaml(const std::string& yaml, const std::string& name, bool numbered_lines);

// A scalar that parses back to exactly `text`.
std::string quote_yaml(const std::string& text);

// The shortest form that parses back to `value`, also in YAML 1.1 readers, which take 1e-4 for a string.
std::string number_yaml(double value);

}  // namespace cinch
