#include <algorithm>
#include <cctype>

#include "core/error.h"
#include "core/text.h"
#include "core/yaml.h"
#include "io/file/checksum.h"
#include "io/file/files.h"
#include "tools/shape/shape.h"
#include "tools/sweep/sweep_file.h"
#include "train/setup/settings.h"

namespace cinch::tools {
namespace {

using Kind = SettingsNode::Kind;

constexpr int64_t kMaxRuns = 10000;
constexpr int kMaxKeyParts = 16;
// With the learning rate and the seed, a name stays within a file system's 255 bytes.
constexpr size_t kLongestName = 160;

// Null where the axis is dropped.
const std::vector<SweepFile::Value>* values_at(const SweepFile& file, const SweepFile::Point& point,
                                               const SweepFile::Axis& axis) {
  const std::vector<SweepFile::Value>* values = &axis.values;
  for (const SweepFile::Override& rule : file.overrides) {
    const auto found = rule.axes.find(axis.name);
    if (found != rule.axes.end() && rule.holds(point.values)) values = found->second ? &*found->second : nullptr;
  }
  return values;
}

// Adds the runs that share the point's values on the axes before `index`, depth first.
void expand(const SweepFile& file, SweepFile::Point point, size_t index, std::vector<SweepFile::Point>& points,
            int64_t& visits) {
  // Skipped runs take time too.
  if (std::ssize(points) == kMaxRuns || ++visits > 100 * kMaxRuns) {
    throw InputError("the sweep has over {} runs; give its axes fewer values", with_commas(kMaxRuns));
  }
  if (index == file.axes.size()) {
    for (const SweepFile::Override& rule : file.overrides) {
      if (!rule.holds(point.values)) continue;
      if (rule.skip) return;
      point.settings.push_back(&rule.settings);
    }
    return points.push_back(std::move(point));
  }
  const SweepFile::Axis& axis = file.axes[index];
  const std::vector<SweepFile::Value>* values = values_at(file, point, axis);
  if (values == nullptr) return expand(file, std::move(point), index + 1, points, visits);
  for (const SweepFile::Value& value : *values) {
    SweepFile::Point next = point;
    next.values[axis.name] = value.label;
    next.settings.push_back(&value.settings);
    if (axis.name == kSeedAxis) next.has_first_seed = &value == &values->front();
    expand(file, std::move(next), index + 1, points, visits);
  }
}

void set_layer(SettingsNode& node, int layer) {
  node.layer = layer;
  for (SettingsNode& child : node.children) set_layer(child, layer);
}

// As an override, but the value keeps its place in its file, for messages and for relative paths.
void assign(SettingsNode& root, const SettingsNode& setting) {
  static const Keys known = train::RunSettings::keys();
  const std::string& key = setting.key;
  if (std::ranges::count(key, '.') >= kMaxKeyParts) {
    throw InputError("{}: unknown setting {}", setting.origin, printable(key));
  }
  SettingsNode* node = &root;
  for (size_t start = 0, dot = 0; dot != std::string::npos; start = dot + 1) {
    dot = key.find('.', start);
    const std::string part = key.substr(start, dot - start);
    auto child = std::ranges::find(node->children, part, &SettingsNode::key);
    node = child != node->children.end() ? &*child : &node->children.emplace_back(SettingsNode{.kind = Kind::Null});
    if (dot == std::string::npos) {
      if (!replaces(setting, *node)) return;
      *node = setting;
      set_layer(*node, root.layer);
    } else if (node->kind != Kind::Map) {
      // `residual: hc` is short for `residual: {kind: hc}`.
      SettingsNode kind = std::exchange(*node, {.origin = setting.origin, .layer = root.layer});
      kind.key = "kind";
      if (kind.kind == Kind::Scalar && std::ranges::count(known, key.substr(0, dot) + ".kind") > 0) {
        node->children.push_back(std::move(kind));
      }
    }
    node->key = part;
  }
}

void assign_all(SettingsNode& tree, const SweepFile::Assignments& settings) {
  ++tree.layer;
  for (const SettingsNode& setting : settings) {
    if (setting.key != "extends") assign(tree, setting);
  }
}

// The file's own settings, on top of any other start that the point names.
SettingsNode start_of(const SweepFile& file, const SweepFile::Point& point) {
  const SettingsNode* parent = nullptr;
  for (const SweepFile::Assignments* settings : point.settings) {
    for (const SettingsNode& setting : *settings) parent = setting.key == "extends" ? &setting : parent;
  }
  if (parent == nullptr) return file.base;
  if (parent->kind != Kind::Scalar)
    throw InputError("{}: extends takes the name of one preset or file", parent->origin);
  const io::fs::path beside = parent->folder / expand_home(parent->text);
  SettingsNode tree =
      train::load_config(io::is_present(beside) && !io::is_folder(beside) ? beside.string() : parent->text);
  assign_all(tree, assignments_in(file.base));
  return tree;
}

// The last part of a key, if that says enough.
std::string short_name(const std::vector<SweepFile::Axis>& axes, const std::string& name) {
  const auto last_part = [](std::string key) {
    if (key.ends_with(".kind")) key.resize(key.rfind('.'));
    return key.substr(key.rfind('.') + 1);
  };
  const auto alike = [&](const SweepFile::Axis& axis) { return last_part(axis.name) == last_part(name); };
  return std::ranges::count_if(axes, alike) > 1 ? name : last_part(name);
}

}  // namespace

bool SweepFile::Override::holds(const AxisValues& values) const {
  return std::ranges::all_of(when, [&](const auto& condition) {
    const auto found = values.find(condition.first);
    return found != values.end() && std::ranges::count(condition.second, found->second) > 0;
  });
}

std::vector<SweepFile::Point> SweepFile::points() const {
  std::vector<Point> all;
  int64_t visits = 0;
  expand(*this, {}, 0, all, visits);
  if (all.empty()) throw InputError("{}: the overrides skip every run of the sweep", base.origin);
  return all;
}

SettingsNode SweepFile::settings_at(const Point& point) const {
  const SettingsNode start = start_of(*this, point);
  SettingsNode tree = start;
  // A word that replaces a whole section must not erase what the point sets within it.
  Keys first;
  Keys last;
  for (const std::string& word : command_line) {
    const std::string section = word.substr(0, word.find('=')) + ".";
    bool encloses = false;
    for (const Assignments* settings : point.settings) {
      for (const SettingsNode& setting : *settings) encloses = encloses || setting.key.starts_with(section);
    }
    (encloses ? first : last).push_back(word);
  }
  apply_overrides(tree, first);
  for (const Assignments* settings : point.settings) assign_all(tree, *settings);
  apply_overrides(tree, last);
  if (const std::optional<Shape> shape = take_shape(tree, start)) {
    if (tree.find("model.width")->origin == "command line") {
      throw InputError("command line: the shape solver chooses model.width; change its budget, or pass shape=null");
    }
    apply_overrides(tree, shape->overrides);
  }
  return tree;
}

std::string SweepFile::name_of(const AxisValues& values) const {
  Keys parts;
  std::string whole;
  bool is_altered = false;
  const auto plain = [&](std::string text) {
    whole += text + '\0';
    for (char& c : text) {
      if (std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '.' || c == '-' || c == '_' || c == '+') continue;
      c = '_';
      is_altered = true;
    }
    return text;
  };
  for (const Axis& axis : axes) {
    const auto found = values.find(axis.name);
    if (found == values.end()) continue;
    parts.push_back(plain(short_name(axes, axis.name)) + "=");
    parts.back() += plain(found->second);
  }
  std::string text = join(parts, ",");
  if (!is_altered && text.size() <= kLongestName) return text;
  return text.substr(0, kLongestName) + "-" + io::hexadecimal(io::checksum(std::as_bytes(std::span(whole)))).substr(8);
}

}  // namespace cinch::tools
