#include "io/data/data_settings.h"

#include <algorithm>

#include "core/error.h"
#include "core/parse_number.h"
#include "core/text.h"
#include "core/transformed.h"
#include "core/yaml.h"
#include "io/data/token_formats.h"

namespace cinch::io {
namespace {

using Kind = SettingsNode::Kind;
using Paths = std::vector<fs::path>;

// Two lists and all other settings must stay within the limits of a settings file, or the run could not be resumed.
constexpr size_t kMostValues = 8192;
constexpr size_t kMostListBytes = 480 << 10;

std::optional<double> number_in(const SettingsNode& node) {
  return node.kind == Kind::Scalar ? parse_number<double>(node.text) : std::nullopt;
}

class SourceReader {
 public:
  explicit SourceReader(std::string key) : key_(std::move(key)) {}

  DataSources sources(const SettingsNode& node) const {
    if (node.kind != Kind::List) return {source(node)};
    const std::vector<SettingsNode>& items = node.children;
    if (items.empty()) refuse(node, "the list is empty; name a file");
    if (std::any_of(items.begin(), items.end(), number_in)) return megatron_blend(items);
    DataSources list;
    for (const SettingsNode& item : items) {
      list.push_back(source(item));
      if ((list.back().weight > 0) != (list.front().weight > 0)) {
        refuse(item, "only some of its sources have a weight; give one to each, or to none");
      }
    }
    return list;
  }

 private:
  [[noreturn]] void refuse(const SettingsNode& node, const std::string& problem) const {
    throw InputError("{}: {}: {}", node.origin, key_, problem);
  }

  DataSources megatron_blend(const std::vector<SettingsNode>& items) const {
    DataSources list;
    for (size_t i = 0; i < items.size(); i += 2) {
      if (i + 1 == items.size() || !number_in(items[i])) {
        refuse(items[i], fmt::format("weights and paths must alternate, as in [0.7, web, 0.3, code], and do not at "
                                     "item {} ('{}'); write a file named like a number as ./NAME",
                                     i + 1, printable(items[i].text)));
      }
      list.push_back({.paths = paths(items[i + 1]), .weight = weight(items[i])});
    }
    return list;
  }

  DataSource source(const SettingsNode& node) const {
    if (node.kind != Kind::Map) return {.paths = paths(node)};
    DataSource result;
    for (const SettingsNode& field : node.children) {
      const Keys fields{"path", "weight", "dtype", "mask"};
      if (std::ranges::find(fields, field.key) == fields.end()) {
        refuse(field, fmt::format("a source has no key '{}'; its keys are {}, as in {{path: web, weight: 0.7}}",
                                  printable(field.key), join(fields, ", ")));
      }
      if (field.kind == Kind::Null) continue;
      if (field.key == "path") result.paths = paths(field);
      if (field.key == "weight") result.weight = weight(field);
      if (field.key == "dtype") result.dtype = dtype(field);
      if (field.key == "mask") result.masks = paths(field);
    }
    if (result.paths.empty()) refuse(node, "a source needs a `path`");
    return result;
  }

  double weight(const SettingsNode& node) const {
    const double value = number_in(node).value_or(0);
    if (value > 0 && value <= RealLimits().max) return value;
    refuse(node, fmt::format("a weight is a number above 0, not '{}'; to leave a source out, remove it",
                             printable(node.text)));
  }

  std::string dtype(const SettingsNode& node) const {
    const Keys types = raw_types();
    if (std::ranges::find(types, node.text) != types.end()) return node.text;
    refuse(node, fmt::format("the dtype '{}' is not one of {}", printable(node.text), join(types, ", ")));
  }

  // As Settings::input_path.
  fs::path path(const SettingsNode& node) const {
    if (node.kind != Kind::Scalar || node.text.empty() || node.text.find('\0') != std::string::npos) {
      refuse(node, "expected a path");
    }
    fs::path absolute;
    for (const fs::path& part : fs::absolute(node.folder / expand_home(node.text))) {
      if (!part.empty() && part != ".") absolute /= part;
    }
    return absolute;
  }

  Paths paths(const SettingsNode& node) const {
    if (node.kind != Kind::List || node.children.empty()) return {path(node)};
    return transformed(node.children, [&](const SettingsNode& item) { return path(item); });
  }

  std::string key_;
};

std::string yaml_of(const Paths& paths) {
  const Keys quoted = transformed(paths, [](const fs::path& path) { return quote_yaml(path.string()); });
  return quoted.size() == 1 ? quoted.front() : "[" + join(quoted, ", ") + "]";
}

// In the shortest form.
std::string yaml_of(const DataSources& sources) {
  const bool is_plain = std::ranges::all_of(
      sources, [](const DataSource& source) { return source.dtype.empty() && source.masks.empty(); });
  Keys items;
  for (const DataSource& source : sources) {
    if (is_plain && source.weight > 0) items.push_back(number_yaml(source.weight));
    std::string fields = "path: " + yaml_of(source.paths);
    if (source.weight > 0) fields += ", weight: " + number_yaml(source.weight);
    if (!source.dtype.empty()) fields += ", dtype: " + source.dtype;
    if (!source.masks.empty()) fields += ", mask: " + yaml_of(source.masks);
    items.push_back(is_plain ? yaml_of(source.paths) : "{" + fields + "}");
  }
  return "[" + join(items, ", ") + "]";
}

size_t values_in(const SettingsNode& node) {
  size_t values = 1 + node.text.size() / 256;
  for (const SettingsNode& child : node.children) values += values_in(child);
  return values;
}

const SettingsNode* list_at(const SettingsNode& tree, const std::string& key) {
  const SettingsNode* node = tree.find(key);
  return node != nullptr && node->kind != Kind::Scalar ? node : nullptr;
}

// Reads data.train or data.valid in any of its forms, with absolute paths.
DataSources sources_at(Settings& settings, const SettingsNode& tree, const std::string& key) {
  const SettingsNode* list = list_at(tree, key);
  if (list == nullptr) {
    const fs::path path = settings.input_path(key);
    return path.empty() ? DataSources{} : DataSources{{.paths = {path}}};
  }
  DataSources sources = SourceReader(key).sources(*list);
  const std::string yaml = yaml_of(sources);
  if (yaml.size() > kMostListBytes || values_in(parse_yaml(yaml, key, false)) > kMostValues) {
    throw InputError("{}: {} may hold {} values, and {} with its paths made absolute; name folders or patterns",
                     list->origin, key, with_commas(kMostValues), as_bytes(kMostListBytes));
  }
  return sources;
}

std::optional<int32_t> id_at(Settings& settings, const std::string& key, int64_t vocab) {
  if (!settings.has(key)) return std::nullopt;
  const int64_t id = settings.integer(key, {.min = 0});
  if (id >= vocab) settings.refuse(key, fmt::format("an id must be below model.vocab = {}", vocab));
  return static_cast<int32_t>(id);
}

}  // namespace

std::string DataSource::name() const {
  return paths.front().string() + (paths.size() > 1 ? fmt::format(" and {} more", paths.size() - 1) : "");
}

Keys DataSettings::keys() {
  return {"data.train",           "data.valid", "data.split",   "data.tokenizer",  "data.sequence",
          "data.shuffle",         "data.dtype", "data.eos",     "data.pad",        "data.documents",
          "data.valid_documents", "data.bos",   "data.context", "data.boundaries", "data.packing"};
}

SettingsNode DataSettings::without_lists(SettingsNode tree) {
  for (const std::string key : {"data.train", "data.valid"}) {
    if (list_at(tree, key) != nullptr) apply_overrides(tree, Keys{key + "=null"});
  }
  return tree;
}

DataSettings DataSettings::read(Settings& settings, const SettingsNode& tree, int64_t vocab) {
  DataSettings data;
  data.train = sources_at(settings, tree, "data.train");
  data.valid = sources_at(settings, tree, "data.valid");
  data.split = settings.real("data.split", kBelowOne, 0);
  if (data.split > 0 && !data.valid.empty())
    settings.refuse("data.split", "data.valid is given too; keep one of them, as with data.split=null");
  if (settings.has("data.tokenizer") && !settings.is("data.tokenizer", "bytes")) {
    data.tokenizer = settings.input_path("data.tokenizer");
  } else {
    settings.choice("data.tokenizer", {"bytes"});
  }
  data.sequence = settings.integer("data.sequence", {.max = kLongestSequence}, 1024);
  if (settings.has("data.context")) data.context = settings.integer("data.context", {.max = kLongestSequence});
  data.shuffle = settings.flag("data.shuffle", true);
  if (settings.has("data.dtype")) data.dtype = settings.choice("data.dtype", raw_types());
  data.eos = id_at(settings, "data.eos", vocab);
  data.names_bos = settings.has("data.bos");
  if (data.names_bos && settings.integer_or("none", "data.bos", {.min = 0}))
    data.bos = id_at(settings, "data.bos", vocab);
  data.pad = id_at(settings, "data.pad", vocab);
  data.documents = settings.flag("data.documents", false);
  data.valid_documents = settings.flag("data.valid_documents", false);
  data.cuts_at_eos = settings.has("data.boundaries") && settings.choice("data.boundaries", {"index", "eos"}) == "eos";
  data.cuts_records =
      settings.has("data.packing") && settings.choice("data.packing", {"records", "stream"}) == "stream";
  return data;
}

void DataSettings::record_lists(ResolvedSettings& resolved) const {
  if (!train.empty() && !resolved.find("data.train")) resolved.set("data.train", yaml_of(train));
  if (!valid.empty() && !resolved.find("data.valid")) resolved.set("data.valid", yaml_of(valid));
}

}  // namespace cinch::io
