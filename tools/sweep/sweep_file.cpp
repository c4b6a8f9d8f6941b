#include "tools/sweep/sweep_file.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/parse_number.h"
#include "core/text.h"
#include "core/transformed.h"
#include "core/yaml.h"
#include "train/setup/settings.h"

namespace cinch::tools {
namespace {

namespace fs = std::filesystem;
using Kind = SettingsNode::Kind;
using Axis = SweepFile::Axis;
using Value = SweepFile::Value;

constexpr size_t kMaxAxes = 32;

[[noreturn]] void refuse(const SettingsNode& node, const std::string& problem) {
  throw InputError("{}: {}", node.origin, problem);
}

bool contains(const Keys& words, const std::string& word) { return std::ranges::find(words, word) != words.end(); }

void check_map(const SettingsNode& map, const std::string& what, const Keys& keys) {
  if (map.kind != Kind::Map) refuse(map, fmt::format("{} must be a map, with the keys {}", what, join(keys, ", ")));
  for (const SettingsNode& child : map.children) {
    if (contains(keys, child.key)) continue;
    refuse(child, fmt::format("{} has no key '{}'; its keys are {}", what, printable(child.key), join(keys, ", ")));
  }
}

// Empty if it is left out.
SettingsNode map_at(const SettingsNode& parent, const std::string& key, const char* example) {
  const SettingsNode* node = parent.find(key);
  if (node == nullptr) return {};
  if (node->kind != Kind::Map) refuse(*node, fmt::format("`{}` must be a map, as {}", key, example));
  return *node;
}

// Numbers get one spelling, so that 2e-3 and 0.002 are the same run.
std::string label_of(const SettingsNode& node) {
  if (node.kind == Kind::Null) return "null";
  if (node.kind != Kind::Scalar)
    return node.children.empty() ? "empty" : join(transformed(node.children, label_of), "-");
  const std::optional<double> number = parse_number<double>(node.text);
  return number && std::abs(*number) < 0x1p53 ? fmt::format("{}", *number) : node.text;
}

// One value stands for a list of it.
std::vector<SettingsNode> items_of(const SettingsNode& node) {
  if (node.kind != Kind::List) return {node};
  if (node.children.empty()) refuse(node, fmt::format("the list for {} is empty; give a value", printable(node.key)));
  return node.children;
}

Keys labels_of(const std::vector<Value>& values) { return transformed(values, &Value::label); }

std::vector<Value> distinct(std::vector<Value> values, const SettingsNode& node) {
  Keys labels = labels_of(values);
  std::ranges::sort(labels);
  if (const auto twice = std::ranges::adjacent_find(labels); twice != labels.end()) {
    refuse(node, fmt::format("the axis {} has the value {} twice; remove one, or give the values names",
                             printable(node.key), printable(*twice)));
  }
  return values;
}

// Lists of equal length, each under its key.
std::vector<Value> values_in_step(const std::vector<SettingsNode>& lists) {
  std::vector<Value> values(items_of(lists.front()).size());
  for (const SettingsNode& list : lists) {
    std::vector<SettingsNode> items = items_of(list);
    if (items.size() != values.size()) {
      refuse(list,
             fmt::format("{} has {}, but {} has {}; keys that move together need equally many", printable(list.key),
                         counted(std::ssize(items), "value"), printable(lists.front().key), values.size()));
    }
    for (size_t i = 0; i < items.size(); ++i) {
      values[i].label += (values[i].settings.empty() ? "" : "-") + label_of(items[i]);
      items[i].key = list.key;
      values[i].settings.push_back(std::move(items[i]));
    }
  }
  return values;
}

Axis read_axis(const SettingsNode& node) {
  const auto all_are = [&](const auto& test) { return std::ranges::all_of(node.children, test); };
  if (node.kind != Kind::Map) return {node.key, true, distinct(values_in_step({node}), node)};
  if (node.key == kLearningRateAxis || node.key == kSeedAxis) refuse(node, node.key + " takes a list of numbers");
  const bool in_step = all_are([](const SettingsNode& child) { return child.kind == Kind::List; });
  const bool named =
      all_are([](const SettingsNode& child) { return child.kind == Kind::Map || child.kind == Kind::Null; });
  if (in_step == named) {
    refuse(node, fmt::format("the axis {} must be a list, keys that each have a list, or names that each have a map of "
                             "settings, as {{small: {{model.width: 64}}}}",
                             printable(node.key)));
  }
  if (in_step) return {node.key, false, distinct(values_in_step(node.children), node)};
  Axis axis{node.key};
  for (const SettingsNode& child : node.children) {
    axis.values.push_back({label_of({.kind = Kind::Scalar, .text = child.key}), assignments_in(child)});
  }
  axis.values = distinct(std::move(axis.values), node);
  return axis;
}

size_t index_of(const std::vector<Axis>& axes, const std::string& name) {
  return std::ranges::find(axes, name, &Axis::name) - axes.begin();
}

const Axis& axis_named(const SweepFile& file, const std::string& name, const SettingsNode& asker) {
  if (const size_t index = index_of(file.axes, name); index < file.axes.size()) return file.axes[index];
  const Keys names = transformed(file.axes, &Axis::name);
  refuse(asker, fmt::format("there is no axis {}; the axes are {}", printable(name), join(names, ", ")));
}

// Refuses one that is not among `known`.
Keys labels_in(const SettingsNode& node, const Keys& known) {
  Keys labels;
  for (const SettingsNode& item : items_of(node)) {
    if (contains(known, labels.emplace_back(label_of(item)))) continue;
    refuse(node, fmt::format("the axis {} has no value {}; it has {}", printable(node.key), printable(labels.back()),
                             join(known, ", ")));
  }
  return labels;
}

// Any values for a key, or some of those that have names.
std::vector<Value> other_values(const Axis& axis, const SettingsNode& node) {
  if (axis.is_key) return distinct(values_in_step({node}), node);
  const Keys picked = labels_in(node, labels_of(axis.values));
  std::vector<Value> values = axis.values;
  std::erase_if(values, [&](const Value& value) { return !contains(picked, value.label); });
  return values;
}

// With the values that overrides bring.
Keys all_labels(const SweepFile& file, const Axis& axis) {
  Keys labels = labels_of(axis.values);
  for (const SweepFile::Override& rule : file.overrides) {
    const auto found = rule.axes.find(axis.name);
    if (found == rule.axes.end() || !found->second) continue;
    for (const Value& value : *found->second) {
      if (!contains(labels, value.label)) labels.push_back(value.label);
    }
  }
  return labels;
}

SweepFile::Override read_override(const SweepFile& file, const SettingsNode& node) {
  check_map(node, "an override", {"when", "set", "axes", "skip"});
  const SettingsNode when = map_at(node, "when", "{model.residual: lns}");
  if (when.children.empty()) refuse(node, "an override needs `when`, as {model.residual: lns}");
  SweepFile::Override rule{.settings = assignments_in(map_at(node, "set", "{train.steps: 100}"))};
  rule.skip = Settings(train::only_keys(node, {"skip"}), {"skip"}).flag("skip", false);
  size_t latest = 0;
  for (const SettingsNode& condition : when.children) {
    rule.when[condition.key] = labels_in(condition, all_labels(file, axis_named(file, condition.key, condition)));
    latest = std::max(latest, index_of(file.axes, condition.key));
  }
  for (const SettingsNode& change : map_at(node, "axes", "{optimizer.lr: [0.01, 0.02]}").children) {
    const Axis& axis = axis_named(file, change.key, change);
    if (index_of(file.axes, change.key) <= latest) {
      refuse(change,
             fmt::format(
                 "the axis {} must come after those in `when`, here {}; the learning rate and the seed count as last",
                 printable(change.key), printable(file.axes[latest].name)));
    }
    rule.axes[change.key] = change.kind == Kind::Null ? std::nullopt : std::optional(other_values(axis, change));
  }
  return rule;
}

void put_learning_rate_and_seed_last(std::vector<Axis>& axes) {
  for (const char* name : {kLearningRateAxis, kSeedAxis}) {
    const auto axis = axes.begin() + static_cast<std::ptrdiff_t>(index_of(axes, name));
    if (axis != axes.end()) std::rotate(axis, axis + 1, axes.end());
  }
}

void apply_axis_flag(SweepFile& file, const std::string& word) {
  const size_t equals = word.find('=');
  if (equals == std::string::npos || equals == 0 || equals + 1 == word.size()) {
    throw InputError("--axis {}: write it as 'optimizer.lr=[1e-3, 3e-3]'", printable(word));
  }
  const std::string text = word.substr(equals + 1);
  // Without its brackets, a list would be one value with commas in it.
  SettingsNode node = parse_yaml(text.front() == '[' || text.front() == '{' ? text : "[" + text + "]",
                                 "--axis " + printable(word), false);
  node.key = word.substr(0, equals);
  const size_t index = index_of(file.axes, node.key);
  if (index == file.axes.size()) {
    file.axes.push_back(read_axis(node));
    put_learning_rate_and_seed_last(file.axes);
    return;
  }
  Axis& axis = file.axes[index];
  axis.values = other_values(axis, node);
  const Keys labels = labels_of(axis.values);
  for (SweepFile::Override& rule : file.overrides) {
    const auto found = rule.axes.find(axis.name);
    if (found == rule.axes.end() || !found->second) continue;
    if (axis.is_key) found->second = axis.values;
    std::erase_if(*found->second, [&](const Value& value) { return !contains(labels, value.label); });
  }
}

// Runs would differ in their names alone if anything else gave an axis' key.
void check_keys(const SweepFile& file) {
  const auto is_axis = [&](const std::string& key) {
    const size_t index = index_of(file.axes, key);
    return index < file.axes.size() && file.axes[index].is_key;
  };
  const auto check = [&](const SweepFile::Assignments& settings, const std::string& own) {
    for (const SettingsNode& setting : settings) {
      if (setting.key == "output") refuse(setting, "the sweep names its runs' folders; give `output` once, at the top");
      if (setting.key == own || !is_axis(setting.key)) continue;
      refuse(setting,
             fmt::format("{} is an axis too; to give it other values, use `axes` in an override", setting.key));
    }
  };
  for (const Axis& axis : file.axes) {
    for (const Value& value : axis.values) check(value.settings, axis.name);
  }
  for (const SweepFile::Override& rule : file.overrides) check(rule.settings, "");
  for (const std::string& word : file.command_line) {
    const std::string key = word.substr(0, word.find('='));
    if (!is_axis(key) && (index_of(file.axes, key) == file.axes.size() || contains(train::RunSettings::keys(), key))) {
      continue;
    }
    throw InputError("command line: {} is an axis of the sweep; write --axis '{}'", printable(key), printable(word));
  }
}

// The key `baseline` of the sweep or of its fit. `whole` is what that names, which has all values of the `spanned`
// axes.
AxisValues read_baseline(const SweepFile& file, const SettingsNode& parent, const char* whole, const Keys& spanned) {
  AxisValues values;
  for (const SettingsNode& value : map_at(parent, "baseline", "{model.residual: pre_ln}").children) {
    if (contains(spanned, value.key)) {
      refuse(value, fmt::format("a {} spans all of {}; leave it out of the baseline", whole, printable(value.key)));
    }
    axis_named(file, value.key, value);
    values[value.key] = label_of(value);
  }
  return values;
}

void read_fit(SweepFile& file, const SettingsNode& fit) {
  check_map(fit, "sweep.fit", {"along", "baseline"});
  const SettingsNode* along = fit.find("along");
  if (along == nullptr || along->text == kLearningRateAxis || along->text == kSeedAxis) {
    refuse(fit,
           "sweep.fit needs `along`: the axis along which compute grows, which is not the learning rate or the seed");
  }
  file.along = axis_named(file, along->text, *along).name;
  file.fit_baseline = read_baseline(file, fit, "family", {file.along, kLearningRateAxis, kSeedAxis});
}

Halving read_halving(const SweepFile& file, const SettingsNode& node) {
  const bool is_map = node.kind == Kind::Map;
  Settings settings({.children = {{.key = "sweep", .children = {node}}}},
                    is_map ? Keys{"sweep.halving.rungs", "sweep.halving.keep"} : Keys{"sweep.halving"});
  if (!is_map && !settings.flag("sweep.halving", false, ", or a map with rungs and keep")) return {};
  if (!file.along.empty()) {
    refuse(node,
           "sweep.fit needs the final loss of every size, which sweep.halving would not give; set one of them to null");
  }
  const Halving usual{3, 0.5};
  if (!is_map) return usual;
  return {settings.integer("sweep.halving.rungs", {.max = Halving::kMostRungs}, usual.rungs),
          settings.real("sweep.halving.keep", {.min = 0.1, .max = 0.9}, usual.keep)};
}

void read_section(SweepFile& file, const SettingsNode& section, const Keys& axis_flags) {
  check_map(section, "sweep", {"axes", "overrides", "seeds", "metric", "fit", "baseline", "halving"});
  for (const SettingsNode& node : map_at(section, "axes", "{optimizer.lr: [0.001, 0.003]}").children) {
    if (node.kind != Kind::Null) file.axes.push_back(read_axis(node));
  }
  put_learning_rate_and_seed_last(file.axes);
  if (const SettingsNode* overrides = section.find("overrides")) {
    for (const SettingsNode& node : items_of(*overrides)) file.overrides.push_back(read_override(file, node));
  }
  for (const std::string& word : axis_flags) apply_axis_flag(file, word);
  if (file.axes.empty() || file.axes.size() > kMaxAxes) {
    throw InputError(
        "{}: a sweep needs 1 to {} axes; list them under sweep.axes, or pass --axis 'optimizer.lr=[1e-3, 3e-3]'",
        file.base.origin, kMaxAxes);
  }
  if (const SettingsNode* fit = section.find("fit")) read_fit(file, *fit);
  file.baseline = read_baseline(file, section, "configuration", {kLearningRateAxis, kSeedAxis});
  SettingsNode choices = train::only_keys(section, {"seeds", "metric"});
  choices.key = "sweep";
  Settings settings({.children = {choices}}, {"sweep.seeds", "sweep.metric"});
  file.seeds = settings.choice("sweep.seeds", {"all", "best"});
  file.metric = settings.choice("sweep.metric", {"auto", "valid_loss", "loss"});
  if (const SettingsNode* halving = section.find("halving")) file.halving = read_halving(file, *halving);
}

}  // namespace

SweepFile::Assignments assignments_in(const SettingsNode& map, const std::string& prefix) {
  SweepFile::Assignments settings;
  for (const SettingsNode& child : map.children) {
    if (child.kind == Kind::Map && !child.children.empty() && child.key.find('.') == std::string::npos) {
      const SweepFile::Assignments inner = assignments_in(child, prefix + child.key + ".");
      settings.insert(settings.end(), inner.begin(), inner.end());
    } else {
      settings.push_back(child);
      settings.back().key = prefix + child.key;
    }
  }
  return settings;
}

SweepFile SweepFile::read(const train::ConfigSource& config, const Keys& axis_flags) {
  SweepFile file{.name = train::config_name(config.file), .base = train::load_config(config.file)};
  for (const std::string& word : config.overrides) {
    if (word.starts_with("sweep.") || word.starts_with("sweep=") || word.starts_with("output=")) {
      apply_overrides(file.base, Keys{word});
    } else {
      file.command_line.push_back(word);
    }
  }
  const SettingsNode section = map_at(file.base, "sweep", "{axes: {optimizer.lr: [0.001, 0.003]}}");
  const SettingsNode output = train::only_keys(file.base, {"output"});
  file.output = Settings(output, {"output"}).output_path("output", fs::path("sweeps") / file.name);
  std::erase_if(file.base.children,
                [](const SettingsNode& child) { return child.key == "sweep" || child.key == "output"; });
  read_section(file, section, axis_flags);
  check_keys(file);
  return file;
}

}  // namespace cinch::tools
