#include "train/tasks/record_template.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/parse_number.h"
#include "core/text.h"
#include "core/transformed.h"
#include "core/utf8.h"

namespace cinch::train {
namespace {

using nlohmann::json;

// As Python's str.strip sees it.
bool is_stripped(char32_t code) { return is_white_space(code) || (code >= 0x1c && code <= 0x1f); }

const json* child_of(const json& parent, std::string_view name) {
  if (parent.is_object()) {
    const auto found = parent.find(std::string(name));
    return found != parent.end() ? &*found : nullptr;
  }
  const std::optional<size_t> index = parse_number<size_t>(name);
  return parent.is_array() && index && *index < parent.size() ? &parent[*index] : nullptr;
}

const json& look_up(const json& record, std::string_view path) {
  if (const json* whole = child_of(record, path)) return *whole;
  const json* value = &record;
  for (size_t start = 0, end = 0; value != nullptr && start < path.size(); start = end + 1) {
    end = std::min(path.find_first_of(".[]", start), path.size());
    if (end > start) value = child_of(*value, path.substr(start, end - start));
  }
  if (value == nullptr) throw InputError("there is no field '{}' (it has {})", printable(path), field_names(record));
  return *value;
}

std::string capitalized(std::string_view original) {
  std::string text(original);
  for (size_t at = 0; at < text.size(); ++at) {
    const auto letter = static_cast<unsigned char>(text[at]);
    text[at] = static_cast<char>(at == 0 ? std::toupper(letter) : std::tolower(letter));
  }
  return text;
}

const std::map<std::string_view, std::string (*)(std::string_view)> kFilters{
    {"", [](std::string_view text) { return std::string(text); }},
    {"strip", [](std::string_view text) { return std::string(strip(text)); }},
    {"lstrip", [](std::string_view text) { return std::string(trim_left(text, is_stripped)); }},
    {"capitalize", capitalized},
    {"line", [](std::string_view text) { return std::string(text) + (text.ends_with('\n') ? "" : "\n"); }}};

}  // namespace

std::string_view strip(std::string_view text) { return trim_left(strip_right(text), is_stripped); }

std::string_view strip_right(std::string_view text) { return trim_right(text, is_stripped); }

std::string field_names(const json& record) {
  std::vector<std::string> names;
  names.reserve(record.size());
  for (const auto& item : record.items()) names.push_back(item.key());
  return names.empty() ? "none" : printable(join(names, ", "));
}

RecordTemplate::RecordTemplate(std::string_view text) {
  for (size_t open = 0; (open = text.find("{{")) != std::string_view::npos;) {
    const size_t close = text.find("}}", open);
    if (close == std::string_view::npos) throw InputError("a {{{{ is never closed; write a field as {{{{name}}}}");
    const std::string_view inside = text.substr(open + 2, close - open - 2);
    const size_t bar = inside.find('|');
    const std::string_view path = strip(inside.substr(0, bar));
    const std::string_view name = bar == std::string_view::npos ? "" : strip(inside.substr(bar + 1));
    if (path.empty()) throw InputError("{{{{{}}}}} names no field", printable(inside));
    if (!kFilters.contains(name)) {
      throw InputError("there is no filter '{}'; use one of strip, lstrip, capitalize and line", printable(name));
    }
    fields_.push_back({std::string(text.substr(0, open)), std::string(path), kFilters.at(name)});
    text.remove_prefix(close + 2);
  }
  end_ = text;
}

std::string RecordTemplate::Field::text_of(const json& value) const {
  if (value.is_structured() || value.is_null()) {
    throw InputError("the field '{}' holds {}, where text is needed", printable(path),
                     value.is_null()    ? "null"
                     : value.is_array() ? "a list"
                                        : "an object");
  }
  return filter(value.is_string() ? value.get<std::string>() : value.dump());
}

std::string RecordTemplate::text(const json& record) const {
  std::string filled;
  for (const Field& field : fields_) filled += field.before + field.text_of(look_up(record, field.path));
  return filled + end_;
}

const json* RecordTemplate::only_field(const json& record) const {
  return fields_.size() == 1 && fields_[0].before.empty() && end_.empty() ? &look_up(record, fields_[0].path) : nullptr;
}

std::vector<std::string> RecordTemplate::texts(const json& record) const {
  const json* list = only_field(record);
  if (list == nullptr || !list->is_array()) return {text(record)};
  return transformed(*list, [&](const json& item) { return fields_[0].text_of(item); });
}

bool RecordTemplate::is_number(const json& record) const {
  const json* value = only_field(record);
  return fields_.empty() || (value != nullptr && (value->is_number() || value->is_boolean()));
}

}  // namespace cinch::train
