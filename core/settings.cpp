#include "core/settings.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <map>

#include "core/error.h"
#include "core/parse_number.h"
#include "core/text.h"
#include "core/transformed.h"
#include "core/yaml.h"

namespace cinch {
namespace {

namespace fs = std::filesystem;
using Kind = SettingsNode::Kind;

bool contains(const Keys& keys, const std::string& key) { return std::ranges::find(keys, key) != keys.end(); }

std::string last_part(const std::string& key) { return key.substr(key.rfind('.') + 1); }

// The names directly under `prefix`, which is empty or ends in a dot, in their first order of appearance.
Keys names_under(const Keys& keys, const std::string& prefix) {
  Keys names;
  for (const std::string& key : keys) {
    if (!key.starts_with(prefix)) continue;
    std::string name = key.substr(prefix.size(), key.find('.', prefix.size()) - prefix.size());
    if (!contains(names, name)) names.push_back(std::move(name));
  }
  return names;
}

// What Megatron and torchtitan call the same things.
std::optional<std::string> translation(const std::string& name) {
  const std::map<std::string, std::string> names{{"global_batch_size", "train.batch"},
                                                 {"batch_size", "train.batch"},
                                                 {"micro_batch_size", "train.micro_batch"},
                                                 {"train_iters", "train.steps"},
                                                 {"hidden_size", "model.width"},
                                                 {"num_layers", "model.layers"},
                                                 {"num_attention_heads", "model.heads"},
                                                 {"vocab_size", "model.vocab"},
                                                 {"seq_length", "data.sequence"},
                                                 {"seq_len", "data.sequence"},
                                                 {"learning_rate", "optimizer.lr"},
                                                 {"tp", "parallel.tensor"},
                                                 {"pp", "parallel.pipeline"},
                                                 {"save", "output"}};
  return names.contains(name) ? std::optional(names.at(name)) : std::nullopt;
}

// A valid name in the wrong section points to its own section, and a slip of the keys to the nearest name in this one.
std::optional<std::string> suggestion(const Keys& known, const std::string& prefix, const std::string& name) {
  Keys elsewhere;
  for (const std::string& key : known) {
    const size_t at = ("." + key + ".").find("." + name + ".");
    if (at != std::string::npos) elsewhere.push_back(key.substr(0, at + name.size()));
  }
  if (!elsewhere.empty()) return nearest(prefix + name, elsewhere);
  if (std::optional<std::string> translated = translation(name)) return translated;
  const std::string closest = nearest(name, names_under(known, prefix));
  // At most a third of it is wrong, or it is spelt out, as `epsilon` is.
  const bool is_slip = 3 * edit_distance(name, closest) <= std::max(name.size(), closest.size()) ||
                       (name.starts_with(closest) && name.size() <= 2 * closest.size() + 1);
  return is_slip ? std::optional(prefix + closest) : std::nullopt;
}

std::string show(const SettingsNode& node) {
  if (node.kind == Kind::Null) return "null";
  const bool hard_to_see = node.text.empty() || node.text.front() == ' ' || node.text.back() == ' ';
  if (node.kind == Kind::Scalar) return hard_to_see ? quote_yaml(node.text) : node.text;
  Keys parts;
  for (const SettingsNode& child : node.children) {
    parts.push_back(node.kind == Kind::Map ? child.key + ": " + show(child) : show(child));
  }
  return node.kind == Kind::Map ? "{" + join(parts, ", ") + "}" : "[" + join(parts, ", ") + "]";
}

// Underscores may group digits.
template <typename Number>
std::optional<Number> number_in(const SettingsNode& node) {
  if (node.kind != Kind::Scalar) return std::nullopt;
  std::string digits = node.text.substr(node.text.starts_with('+') ? 1 : 0);
  std::erase(digits, '_');
  return parse_number<Number>(digits);
}

// The limits that only keep a value finite are named when they are what it breaks.
std::string describe(RealLimits limits, double value) {
  const double huge = RealLimits().max;
  Keys bounds;
  if (limits.min > -huge || value < -huge) {
    bounds.push_back(fmt::format("{} {}", limits.exclude_min ? "above" : "at least", limits.min));
  }
  if (limits.max < huge || value > huge) {
    bounds.push_back(fmt::format("{} {}", limits.exclude_max ? "below" : "at most", limits.max));
  }
  return "a number that is " + join(bounds, " and ");
}

// The key that selects the kind of the nearest section around `key` that has one, and its value.
ResolvedSettings::Entry kind_around(std::string key, const Keys& known, const ResolvedSettings& resolved) {
  while (true) {
    ensure(key.find('.') != std::string::npos, "only a section's kind leaves a setting unread");
    key.resize(key.rfind('.'));
    const std::string selector = key + (contains(known, key + ".shape") ? ".shape" : ".kind");
    for (const std::string& recorded : {selector, key}) {
      if (const std::optional<std::string> kind = resolved.find(recorded)) return {selector, *kind};
    }
  }
}

// Later leaves replace earlier ones of the same name.
void list_leaves(const SettingsNode& map, const std::string& prefix, std::map<std::string, const SettingsNode*>& out) {
  for (const SettingsNode& child : map.children) {
    if (child.kind == Kind::Map) {
      list_leaves(child, prefix + child.key + ".", out);
    } else {
      out[prefix + child.key] = &child;
    }
  }
}

std::string yaml_under(const ResolvedSettings& settings, const Keys& keys, const std::string& prefix) {
  std::string yaml;
  const std::string indent(2 * std::ranges::count(prefix, '.'), ' ');
  for (const std::string& name : names_under(keys, prefix)) {
    const std::optional<std::string> value = settings.find(prefix + name);
    yaml += indent + name + (value ? ": " + *value + "\n" : ":\n" + yaml_under(settings, keys, prefix + name + "."));
  }
  return yaml;
}

}  // namespace

void ResolvedSettings::set(const std::string& key, const std::string& value) {
  const auto known = std::ranges::find(entries_, key, &Entry::first);
  (known == entries_.end() ? entries_.emplace_back() : *known) = {key, value};
}

std::optional<std::string> ResolvedSettings::find(const std::string& key) const {
  const auto known = std::ranges::find(entries_, key, &Entry::first);
  return known == entries_.end() ? std::nullopt : std::optional(known->second);
}

std::string ResolvedSettings::yaml() const { return yaml_under(*this, transformed(entries_, &Entry::first), ""); }

Settings::Settings(SettingsNode tree, Keys known) : tree_(std::move(tree)), known_(std::move(known)) {
  check_known(tree_, "");
}

void Settings::check_known(const SettingsNode& map, const std::string& prefix) const {
  const Keys names = names_under(known_, prefix);
  for (const SettingsNode& child : map.children) {
    const std::string key = prefix + child.key;
    if (child.key.find('.') != std::string::npos && contains(known_, key)) {
      throw InputError("{}: dotted keys such as {} are for the command line; in YAML, nest them", child.origin, key);
    }
    if (!contains(names, child.key)) {
      // An override such as trian.steps=5 is named whole.
      const bool one_override = child.origin == "command line" && child.kind == Kind::Map && child.children.size() == 1;
      const std::string rest = one_override ? "." + child.children[0].key : "";
      const std::optional<std::string> better = suggestion(known_, prefix, child.key);
      const std::string advice =
          better ? fmt::format("did you mean {}?", contains(known_, *better + rest) ? *better + rest : *better)
                 : "the keys here are " + join(names, ", ");
      throw InputError("{}: unknown setting {}; {}", child.origin, printable(key + rest), advice);
    }
    const Keys inner = names_under(known_, key + ".");
    if (child.kind == Kind::Map && !inner.empty()) check_known(child, key + ".");
    if (child.kind == Kind::Map || child.kind == Kind::Null || inner.empty()) continue;
    if (child.kind == Kind::List && contains(known_, key)) continue;
    if (contains(known_, key) && contains(known_, key + ".kind")) continue;
    refuse(key, fmt::format("expected a map such as {{{}: ...}}, with the keys {}", inner[0], join(inner, ", ")));
  }
}

void Settings::check_all_read() const { check_read(tree_, ""); }

void Settings::check_read(const SettingsNode& map, const std::string& prefix) const {
  for (const SettingsNode& child : map.children) {
    const std::string key = prefix + child.key;
    if (child.kind == Kind::Null || read_.contains(key)) continue;
    if (child.kind == Kind::Map) {
      check_read(child, key + ".");
      continue;
    }
    const auto [selector, kind] = kind_around(key, known_, resolved_);
    const SettingsNode* selected = tree_.find(selector);
    if (selected != nullptr && selected->layer > child.layer) continue;
    refuse(key, fmt::format("has no effect when {} is {}; remove it, or change the {}", selector, kind,
                            last_part(selector)));
  }
}

void Settings::refuse(const std::string& key, const std::string& problem) const {
  const SettingsNode* node = tree_.find(key);
  if (node != nullptr) throw InputError("{}: {} = {}: {}", node->origin, key, printable(show(*node)), problem);
  const std::optional<std::string> fallback = resolved_.find(key);
  if (fallback) throw InputError("{}: {} = {} (the default): {}", tree_.origin, key, *fallback, problem);
  throw InputError("{}: {} is missing; {}", tree_.origin, key, problem);
}

const SettingsNode* Settings::take(const std::string& key, bool required) {
  ensure(contains(known_, key), "a component declares every key that it reads");
  read_.insert(key);
  const SettingsNode* node = tree_.find(key);
  if (node == nullptr && required) {
    refuse(key,
           fmt::format("add `{}` under `{}`, or pass {}=VALUE", last_part(key), key.substr(0, key.rfind('.')), key));
  }
  return node;
}

bool Settings::is_list(const std::string& key) const { return has(key) && tree_.find(key)->kind == Kind::List; }

bool Settings::is_fraction(const std::string& key) const {
  const double value = has(key) ? number_in<double>(*tree_.find(key)).value_or(0) : 0;
  return value > 0 && value < 1;
}

const SettingsNode& Settings::as_list_node(const std::string& key, const SettingsNode& node) const {
  if (node.kind != Kind::List) refuse(key, "expected a list of numbers in square brackets");
  return node;
}

int64_t Settings::to_integer(const std::string& key, const SettingsNode& node, IntegerLimits limits) const {
  std::optional<int64_t> value = number_in<int64_t>(node);
  const std::optional<double> real = number_in<double>(node);
  // 2e4 and 25.0 are whole numbers, but 25.000 may well mean thousands.
  const size_t dot = node.text.find('.');
  const bool may_be_grouped = dot != std::string::npos && dot + 4 == node.text.size() && node.text.ends_with("000");
  if (!value && real && !may_be_grouped && std::abs(*real) < 0x1p53 && *real == std::trunc(*real)) {
    value = static_cast<int64_t>(*real);
  }
  if (!value || *value < limits.min || *value > limits.max) {
    refuse(key, fmt::format("expected a whole number from {} to {}, not '{}'", limits.min, limits.max,
                            printable(show(node))));
  }
  return *value;
}

double Settings::to_real(const std::string& key, const SettingsNode& node, RealLimits limits) const {
  const double value = number_in<double>(node).value_or(NAN);
  const bool above = limits.exclude_min ? value > limits.min : value >= limits.min;
  const bool below = limits.exclude_max ? value < limits.max : value <= limits.max;
  if (!above || !below) {
    refuse(key, fmt::format("expected {}, not '{}'", describe(limits, value), printable(show(node))));
  }
  return value;
}

int64_t Settings::integer(const std::string& key, IntegerLimits limits, std::optional<int64_t> fallback) {
  const SettingsNode* node = take(key, !fallback);
  const int64_t value = node != nullptr ? to_integer(key, *node, limits) : *fallback;
  resolved_.set(key, std::to_string(value));
  return value;
}

std::optional<int64_t> Settings::integer_or(const std::string& word, const std::string& key, IntegerLimits limits,
                                            std::optional<int64_t> fallback) {
  const SettingsNode* node = take(key, false);
  if (node != nullptr ? number_in<double>(*node).has_value() : fallback.has_value()) {
    return integer(key, limits, fallback);
  }
  if (node != nullptr && node->text != word) refuse(key, fmt::format("expected {}, or a whole number", word));
  resolved_.set(key, word);
  return std::nullopt;
}

int64_t Settings::count(const std::string& key, IntegerLimits limits) {
  const std::map<int, double> suffixes{{'k', 1e3}, {'m', 1e6}, {'b', 1e9}, {'g', 1e9}, {'t', 1e12}};
  SettingsNode digits = *take(key, true);
  if (number_in<double>(digits)) return integer(key, limits);
  const auto suffix = suffixes.find(digits.text.empty() ? 0 : std::tolower(static_cast<uint8_t>(digits.text.back())));
  if (suffix != suffixes.end()) digits.text.pop_back();
  const double value = suffix != suffixes.end() ? number_in<double>(digits).value_or(NAN) * suffix->second : NAN;
  const double whole = std::round(value);
  const bool is_valid = std::abs(value - whole) <= 1e-12 * whole && whole >= static_cast<double>(limits.min) &&
                        whole <= static_cast<double>(limits.max);
  if (!is_valid) {
    refuse(key, fmt::format("expected a whole number from {} to {}, such as 5000, 1.28k, 300M, 100B or 2T", limits.min,
                            limits.max));
  }
  resolved_.set(key, std::to_string(std::llround(whole)));
  return std::llround(whole);
}

double Settings::real(const std::string& key, RealLimits limits, std::optional<double> fallback) {
  const SettingsNode* node = take(key, !fallback);
  const double value = node != nullptr ? to_real(key, *node, limits) : *fallback;
  resolved_.set(key, number_yaml(value));
  return value;
}

bool Settings::flag(const std::string& key, bool fallback, const std::string& other_forms) {
  const SettingsNode* node = take(key, false);
  bool value = fallback;
  if (node != nullptr) {
    value = contains({"true", "True", "TRUE", "yes", "on"}, node->text);
    if (!value && !contains({"false", "False", "FALSE", "no", "off"}, node->text)) {
      refuse(key, "expected true or false" + other_forms);
    }
  }
  resolved_.set(key, value ? "true" : "false");
  return value;
}

std::string Settings::choice(const std::string& key, const std::vector<std::string>& options,
                             const std::string& other_forms) {
  const SettingsNode* node = take(key, false);
  std::string value = node != nullptr ? node->text : options.front();
  if (!contains(options, value)) {
    refuse(key, "this release supports " + std::string(options.size() == 1 ? "only " : "") + join(options, ", ") +
                    other_forms);
  }
  resolved_.set(key, value);
  return value;
}

std::string Settings::kind(const std::string& key, const Keys& options, const Keys& with_keys) {
  const ResolvedSettings before = resolved_;
  std::string value = choice(has(key) && tree_.find(key)->kind == Kind::Map ? key + ".kind" : key, options);
  resolved_ = before;
  resolved_.set(contains(with_keys, value) ? key + ".kind" : key, value);
  return value;
}

std::vector<std::string> Settings::choices(const std::string& key, const std::vector<std::string>& options) {
  std::vector<std::string> values;
  for (const SettingsNode& item : take(key, true)->children) {
    if (!contains(options, item.text)) refuse(key, "each item must be one of " + join(options, ", "));
    values.push_back(item.text);
  }
  resolved_.set(key, "[" + join(values, ", ") + "]");
  return values;
}

Keys Settings::words(const std::string& key, const std::function<std::string(const SettingsNode&)>& canonical) {
  const SettingsNode* node = take(key, false);
  if (node == nullptr) return {};
  Keys values;
  for (const SettingsNode& item : node->kind == Kind::List ? std::span(node->children) : std::span(node, 1)) {
    if (item.kind != Kind::Scalar || item.text.empty() || item.text.find('\0') != std::string::npos)
      refuse(key, "expected text, or a list of texts in square brackets");
    values.push_back(canonical ? canonical(item) : item.text);
  }
  if (!values.empty()) resolved_.set(key, "[" + join(transformed(values, quote_yaml), ", ") + "]");
  return values;
}

std::vector<int64_t> Settings::integers(const std::string& key, IntegerLimits limits) {
  const auto read = [&](const SettingsNode& item) { return to_integer(key, item, limits); };
  std::vector<int64_t> values = transformed(as_list_node(key, *take(key, true)).children, read);
  resolved_.set(key, as_list(values));
  return values;
}

std::vector<double> Settings::reals(const std::string& key, RealLimits limits,
                                    std::optional<std::vector<double>> fallback) {
  const SettingsNode* node = take(key, !fallback);
  const auto read = [&](const SettingsNode& item) { return to_real(key, item, limits); };
  std::vector<double> values =
      node != nullptr ? transformed(as_list_node(key, *node).children, read) : std::move(*fallback);
  resolved_.set(key, "[" + join(transformed(values, number_yaml), ", ") + "]");
  return values;
}

std::map<std::string, double> Settings::named_reals(const std::string& key, RealLimits limits) {
  const SettingsNode* node = take(key, false);
  std::map<std::string, const SettingsNode*> leaves;
  if (node != nullptr && node->kind != Kind::Map) refuse(key, "expected a map of names and numbers, as {name: 0.5}");
  if (node != nullptr) list_leaves(*node, "", leaves);
  std::map<std::string, double> values;
  Keys written;
  for (const auto& [name, leaf] : leaves) {
    if (leaf->kind == Kind::Null) continue;
    values[name] = to_real(key, *leaf, limits);
    written.push_back(quote_yaml(name) + ": " + number_yaml(values[name]));
  }
  if (!values.empty()) resolved_.set(key, "{" + join(written, ", ") + "}");
  return values;
}

const std::string& Settings::path_text(const std::string& key, const SettingsNode& node) const {
  if (node.kind != Kind::Scalar || node.text.empty() || node.text.find('\0') != std::string::npos) {
    refuse(key, "expected one path");
  }
  return node.text;
}

fs::path Settings::record_path(const std::string& key, const fs::path& path) {
  // ".." stays, since removing it would change the meaning of a path through a symbolic link.
  fs::path absolute;
  for (const fs::path& part : fs::absolute(path)) {
    if (!part.empty() && part != ".") absolute /= part;
  }
  resolved_.set(key, quote_yaml(absolute.string()));
  return absolute;
}

fs::path Settings::input_path(const std::string& key) {
  const SettingsNode* node = take(key, false);
  return node != nullptr ? record_path(key, node->folder / expand_home(path_text(key, *node))) : fs::path();
}

fs::path Settings::output_path(const std::string& key, const fs::path& fallback) {
  const SettingsNode* node = take(key, false);
  return record_path(key, node != nullptr ? expand_home(path_text(key, *node)) : fallback);
}

}  // namespace cinch
