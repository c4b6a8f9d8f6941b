#include "core/settings_tree.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "core/error.h"
#include "core/text.h"
#include "core/text_file.h"
#include "core/yaml.h"

namespace cinch {
namespace {

namespace fs = std::filesystem;
using Kind = SettingsNode::Kind;

constexpr int64_t kMaxFileBytes = 1 << 20;
constexpr int kMaxExtends = 8;
constexpr int kMaxKeyParts = 16;
// Where a word is short for {kind: WORD}.
bool takes_a_word(std::string_view section) { return section == "model.residual" || section == "model.recipe"; }

void stamp(SettingsNode& node, const fs::path& folder, int layer) {
  node.folder = folder;
  node.layer = layer;
  for (SettingsNode& child : node.children) stamp(child, folder, layer);
}

auto child_named(SettingsNode& map, std::string_view key) {
  return std::ranges::find(map.children, key, &SettingsNode::key);
}

void remove_child(SettingsNode& map, std::string_view key) {
  std::erase_if(map.children, [&](const SettingsNode& child) { return child.key == key; });
}

// Maps merge key by key; anything else replaces. A null stays in the tree, so that its key is still checked.
void merge(SettingsNode& base, SettingsNode top) {
  for (SettingsNode& child : top.children) {
    const auto old = child_named(base, child.key);
    if (old == base.children.end()) {
      base.children.push_back(std::move(child));
    } else if (old->kind == Kind::Map && child.kind == Kind::Map) {
      merge(*old, std::move(child));
    } else if (replaces(child, *old)) {
      *old = std::move(child);
    }
  }
  base.origin = top.origin;
  base.layer = top.layer;
}

std::vector<std::string> preset_names(const fs::path& presets) {
  std::vector<std::string> names;
  std::error_code missing;
  for (const auto& entry : fs::directory_iterator(presets, missing)) {
    if (entry.path().extension() == ".yaml") names.push_back(entry.path().stem());
  }
  std::ranges::sort(names);
  return names;
}

// `asker` prefixes the message when the name comes from another file.
fs::path locate(const std::string& name, const fs::path& folder, const fs::path& presets, const std::string& asker) {
  std::error_code unreadable;
  fs::path file = folder / expand_home(name);
  // A file that cannot be looked at, or a broken link, does not give way to a preset. Reading it names the cause.
  const bool is_absent = fs::symlink_status(file, unreadable).type() == fs::file_type::not_found;
  if (!is_absent && !fs::is_directory(file, unreadable)) return file;
  std::string lower = name;
  std::transform(lower.begin(), lower.end(), lower.begin(), [](unsigned char c) { return std::tolower(c); });
  const std::vector<std::string> names = preset_names(presets);
  if (std::ranges::find(names, lower) != names.end()) return presets / (lower + ".yaml");
  if (fs::is_directory(file, unreadable)) {
    if (fs::exists(file / "config.yaml", unreadable)) return file / "config.yaml";
    throw InputError("{}{} is a folder with no config.yaml; name a run or a settings file", asker, file.string());
  }
  throw InputError("{}there is no settings file '{}' and no preset of that name (presets: {})", asker, file.string(),
                   names.empty() ? "none found in " + presets.string() : join(names, ", "));
}

SettingsNode load_file(const fs::path& file, const fs::path& presets, int depth) {
  const char* advice = "too large for settings; data belongs in data.train=FILE";
  SettingsNode root = parse_settings(read_small_file(file, kMaxFileBytes, advice), file.string());
  stamp(root, file.parent_path(), -depth);
  const SettingsNode* parent = root.find("extends");
  if (parent != nullptr && parent->kind != Kind::Scalar) {
    throw InputError("{}: extends takes the name of one preset or file", parent->origin);
  }
  if (parent != nullptr && depth == kMaxExtends) {
    throw InputError("{}: extends goes over {} files deep; does a file extend itself?", parent->origin, kMaxExtends);
  }
  SettingsNode base;
  if (parent != nullptr) {
    base = load_file(locate(parent->text, parent->folder, presets, parent->origin + ": extends: "), presets, depth + 1);
  }
  remove_child(root, "extends");
  merge(base, std::move(root));
  return base;
}

// Only brackets and quotes call for the parser, so that a path may hold '#' or ': ' unquoted.
SettingsNode parse_override_value(const std::string& key, const std::string& text) {
  if (text.empty()) throw InputError("command line: {0}= has no value; to remove a setting, write {0}=null", key);
  SettingsNode value{.kind = Kind::Scalar, .text = text, .origin = "command line"};
  if (std::string_view("[{\"'").find(text.front()) != std::string_view::npos) {
    return parse_yaml(text, fmt::format("command line ({}={})", key, printable(text)), false);
  }
  if (text == "null" || text == "Null" || text == "NULL" || text == "~") value.kind = Kind::Null;
  return value;
}

void apply_override(SettingsNode& root, const std::string& word, int layer) {
  const size_t equals = word.find('=');
  const std::string key = word.substr(0, equals);
  if (equals == std::string::npos || key.empty() || std::ranges::count(key, '.') >= kMaxKeyParts) {
    std::error_code absent;
    throw InputError("command line: '{}' is not of the form key=value, such as {}", printable(word),
                     fs::is_regular_file(word, absent) ? "data.train=" + printable(word) : "train.steps=100");
  }
  SettingsNode value = parse_override_value(printable(key), word.substr(equals + 1));
  stamp(value, "", layer);

  SettingsNode* map = &root;
  size_t start = 0;
  for (size_t dot = 0; (dot = key.find('.', start)) != std::string::npos; start = dot + 1) {
    const std::string part = key.substr(start, dot - start);
    auto child = child_named(*map, part);
    if (child == map->children.end()) child = map->children.insert(child, {.kind = Kind::Null, .key = part});
    if (child->kind == Kind::Null) *child = {.key = part, .origin = "command line", .layer = layer};
    if (child->kind == Kind::Scalar && takes_a_word(key.substr(0, dot))) {
      SettingsNode word_given = std::exchange(*child, {.key = part, .origin = child->origin, .layer = child->layer});
      word_given.key = "kind";
      child->children.push_back(std::move(word_given));
    }
    if (child->kind != Kind::Map) {
      throw InputError("command line: cannot set {}, because {} is not a map ({}); replace it whole", printable(key),
                       printable(key.substr(0, dot)), child->origin);
    }
    map = &*child;
  }
  value.key = key.substr(start);
  remove_child(*map, value.key);
  map->children.push_back(std::move(value));
}

}  // namespace

const SettingsNode* SettingsNode::find(std::string_view dotted_key) const {
  if (kind != Kind::Map) return nullptr;
  const size_t dot = dotted_key.find('.');
  for (const SettingsNode& child : children) {
    if (child.key != dotted_key.substr(0, dot) || child.kind == Kind::Null) continue;
    return dot == std::string_view::npos ? &child : child.find(dotted_key.substr(dot + 1));
  }
  return nullptr;
}

SettingsNode parse_settings(const std::string& yaml, const std::string& name) {
  SettingsNode root = parse_yaml(yaml, name, true);
  if (root.kind == Kind::Null) throw InputError("{} holds no settings; it needs at least a `model` section", name);
  if (root.kind != Kind::Map) {
    throw InputError("{} is not a settings file: expected YAML sections such as `model:` and `data:`", name);
  }
  root.origin = name;
  return root;
}

fs::path find_settings(const std::string& name, const fs::path& presets) { return locate(name, "", presets, ""); }

SettingsNode load_settings(const std::string& file_or_preset, const fs::path& presets) {
  const fs::path file = find_settings(file_or_preset, presets);
  try {
    return load_file(file, presets, 0);
  } catch (const InputError& error) {
    if (file.extension() != ".txt" && file.extension() != ".jsonl") throw;
    throw InputError("{}\nIf {} is text to train on, name settings first: cinch train demo data.train=FILE",
                     error.what(), file.string());
  }
}

void apply_overrides(SettingsNode& root, std::span<const std::string> overrides) {
  for (const std::string& word : overrides) apply_override(root, word, ++root.layer);
}

fs::path expand_home(const std::string& path) {
  const char* home = std::getenv("HOME");
  return home != nullptr && path.starts_with("~/") ? fs::path(home) / path.substr(2) : fs::path(path);
}

}  // namespace cinch
