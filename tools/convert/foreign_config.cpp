#include "tools/convert/foreign_config.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/error.h"
#include "core/parse_number.h"
#include "core/text.h"
#include "core/text_file.h"
#include "core/yaml.h"
#include "train/setup/settings.h"

namespace cinch::tools::convert {
namespace {

using Kind = SettingsNode::Kind;

constexpr int64_t kMaxFileBytes = 1 << 20;
constexpr size_t kMaxKeyBytes = 256;
constexpr size_t kMaxSubstitutedBytes = 4096;
constexpr size_t kMostListed = 40;

bool is_within(const std::string& key, const std::string& outer) {
  return key.starts_with(outer) && (key.size() == outer.size() || key[outer.size()] == '.');
}

std::optional<double> as_number(std::string text) {
  std::erase(text, '_');
  const std::optional<double> value = parse_number<double>(text);
  return value && std::isfinite(*value) ? value : std::nullopt;
}

// One spelling for equal numbers, and for equal truth values.
std::string plain(const std::string& text) {
  if (text == "True" || text == "TRUE" || text == "yes" || text == "on") return "true";
  if (text == "False" || text == "FALSE" || text == "no" || text == "off") return "false";
  const std::optional<double> number = as_number(text);
  return number ? number_yaml(*number) : text;
}

std::vector<std::string> shortened(std::vector<std::string> lines) {
  if (lines.size() <= kMostListed) return lines;
  const size_t more = lines.size() - kMostListed;
  lines.resize(kMostListed);
  lines.push_back(fmt::format("and {} more", more));
  return lines;
}

}  // namespace

ForeignConfig::ForeignConfig(const std::filesystem::path& file)
    : ForeignConfig(
          file, read_small_file(file, kMaxFileBytes, "too large for settings; name a YAML file, or a model's folder")) {
}

ForeignConfig::ForeignConfig(std::filesystem::path file, const std::string& text) : file_(std::move(file)) {
  const SettingsNode root = parse_yaml(text, file_.string(), true);
  if (root.kind != Kind::Map) throw InputError("{} holds no settings; expected keys with values", file_.string());
  flatten(root, "");
}

void ForeignConfig::flatten(const SettingsNode& node, const std::string& key) {
  if (key.size() > kMaxKeyBytes) {
    throw InputError("{}: a key with those above it may take {} bytes at most", node.origin, kMaxKeyBytes);
  }
  if (node.kind == Kind::Null) nulls_.insert(key);
  if (node.kind == Kind::Scalar) values_.push_back({key, node.text, node.origin});
  for (size_t index = 0; index < node.children.size(); ++index) {
    const SettingsNode& child = node.children[index];
    flatten(child, (key.empty() ? "" : key + ".") + (node.kind == Kind::Map ? child.key : std::to_string(index)));
  }
}

bool ForeignConfig::has(const std::string& key) const {
  return std::ranges::any_of(values_, [&](const Value& value) { return is_within(value.key, key); });
}

void ForeignConfig::assume(const std::string& key, const std::string& value) {
  if (!value.empty() && !has(key) && !is_null(key)) values_.push_back({key, value, file_.string(), true});
}

Keys ForeignConfig::keys_under(const std::string& key) const {
  Keys keys;
  for (const Value& value : values_) {
    if (value.key.starts_with(key + ".")) keys.push_back(value.key.substr(0, value.key.find('.', key.size() + 1)));
  }
  keys.erase(std::unique(keys.begin(), keys.end()), keys.end());
  return keys;
}

const ForeignConfig::Value* ForeignConfig::take(const std::string& key, bool required) {
  for (Value& value : values_) {
    if (!is_within(value.key, key)) continue;
    if (value.key != key) throw InputError("{}: {}: expected one value, not a list or map", value.origin, key);
    value.asked = true;
    return &value;
  }
  if (required) throw InputError("{} does not give {}; add it", file_.string(), key);
  return nullptr;
}

std::string ForeignConfig::text(const std::string& key, const std::optional<std::string>& fallback) {
  const Value* value = take(key, !fallback);
  return value != nullptr ? value->text : *fallback;
}

double ForeignConfig::real(const std::string& key, std::optional<double> fallback) {
  const Value* value = take(key, !fallback);
  if (value == nullptr) return *fallback;
  const std::optional<double> number = as_number(value->text);
  if (!number) throw InputError("{}: {}: expected a number", value->origin, show(key));
  return *number;
}

int64_t ForeignConfig::integer(const std::string& key, std::optional<int64_t> fallback) {
  const Value* value = take(key, !fallback);
  if (value == nullptr) return *fallback;
  const double number = as_number(value->text).value_or(-1);
  if (number < 0 || number > INT32_MAX || number != std::trunc(number)) {
    throw InputError("{}: {}: expected a whole number from 0 to {}", value->origin, show(key), INT32_MAX);
  }
  return static_cast<int64_t>(number);
}

bool ForeignConfig::flag(const std::string& key, bool fallback) {
  const Value* value = take(key, false);
  if (value == nullptr) return fallback;
  const std::string word = plain(value->text);
  if (word != "true" && word != "false") throw InputError("{}: {}: expected true or false", value->origin, show(key));
  return word == "true";
}

void ForeignConfig::ignore(const std::string& prefix, const Keys& names) {
  for (const std::string& name : names) {
    for (Value& value : values_) value.asked |= is_within(value.key, prefix + name);
  }
}

void ForeignConfig::ignore_if(const std::string& key, const std::string& value) {
  for (Value& given : values_) given.asked |= given.key == key && plain(given.text) == plain(value);
}

void ForeignConfig::substitute(const std::string& section) {
  std::map<std::string, std::string> variables;
  for (const Value& value : values_) {
    if (value.key.starts_with(section + ".")) variables[value.key.substr(section.size() + 1)] = value.text;
  }
  std::erase_if(values_, [&](const Value& value) { return is_within(value.key, section); });
  for (Value& value : values_) {
    for (size_t at = 0; (at = value.text.find("${", at)) != std::string::npos;) {
      const size_t close = value.text.find('}', at);
      if (close == std::string::npos) break;
      const auto found = variables.find(value.text.substr(at + 2, close - at - 2));
      if (found != variables.end()) value.text.replace(at, close + 1 - at, found->second);
      at += found != variables.end() ? found->second.size() : 2;
      if (value.text.size() > kMaxSubstitutedBytes) {
        throw InputError("{}: a value with variables may take {} bytes at most", value.origin, kMaxSubstitutedBytes);
      }
    }
  }
}

void ForeignConfig::collapse(const std::string& list, const std::string& reason) {
  std::map<std::string, std::string> first;
  for (const std::string& key : keys_under(list)) {
    std::map<std::string, std::string> content;
    for (Value& value : values_) {
      if (!is_within(value.key, key)) continue;
      content[value.key.substr(key.size())] = plain(value.text);
      value.asked |= !first.empty();
    }
    if (first.empty()) first = content;
    if (content == first) continue;
    obstacles_.push_back(fmt::format("{} differs from the first item: {}", printable(key), reason));
    return;
  }
}

// The key with its value, or with all the values under it, which now count as asked for.
std::string ForeignConfig::show(const std::string& key) {
  std::vector<std::string> parts;
  for (Value& value : values_) {
    if (!is_within(value.key, key)) continue;
    value.asked = true;
    const bool bare = value.key == key || value.key == fmt::format("{}.{}", key, parts.size());
    parts.push_back(bare ? value.text : value.key.substr(key.size() + 1) + ": " + value.text);
  }
  return parts.empty() ? printable(key) : printable(key) + " = " + printable(join(parts, ", "));
}

void ForeignConfig::refuse(const std::string& key, const std::string& reason) {
  obstacles_.push_back(show(key) + ": " + reason);
}

void ForeignConfig::require(const std::string& key, const std::string& value, const std::string& reason,
                            const std::string& fallback) {
  if (plain(text(key, fallback.empty() ? value : fallback)) == plain(value)) return;
  refuse(has(key) ? key : fmt::format("{} = {} (the default)", key, fallback), reason);
}

void ForeignConfig::check() const {
  if (obstacles_.empty()) return;
  throw InputError("cannot import {}, as cinch would not compute the same:\n  {}", file_.string(),
                   join(shortened(obstacles_), "\n  "));
}

void ForeignConfig::note(const std::string& key, const std::string& remark) {
  notes_.push_back(show(key) + ": " + remark);
}

std::vector<std::string> ForeignConfig::left_behind() const {
  std::vector<std::string> lines = notes_;
  for (const Value& value : values_) {
    if (!value.asked) lines.push_back(printable(value.key) + " = " + printable(value.text));
  }
  return shortened(std::move(lines));
}

model::ModelSettings checked_model(const ResolvedSettings& settings, const ForeignConfig& config) {
  const SettingsNode tree = parse_yaml(settings.yaml(), "cannot import " + config.file().string(), false);
  return train::RunSettings::read(tree, std::nullopt, train::Purpose::Plan).model;
}

}  // namespace cinch::tools::convert
