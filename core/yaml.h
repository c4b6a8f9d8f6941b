#pragma once

#include <string>

#include "core/settings_tree.h"

namespace cinch {

// Parses one YAML document of any kind. Origins are "name:line", or `name` alone without `numbered_lines`.
// Resolves aliases and `<<`. Refuses repeated keys, unknown tags, further documents, and trees beyond the limits of
// nesting and size. Stray bytes that are not UTF-8 are kept. A null keeps its spelling as its text.
SettingsNode parse_yaml(const std::string& yaml, const std::string& name, bool numbered_lines);

// False for a key with nothing after it, as when all of its section is commented out, over an inherited map. Over any
// other value such a key may mean either thing, and is refused.
bool replaces(const SettingsNode& value, const SettingsNode& inherited);

// A scalar that parses back to exactly `text`. It is UTF-8 even if the text is not, so JSON can hold it.
std::string quote_yaml(const std::string& text);

// The shortest form that parses back to `value`, also in YAML 1.1 readers, which take 1e-4 for a string.
std::string number_yaml(double value);

}  // namespace cinch
