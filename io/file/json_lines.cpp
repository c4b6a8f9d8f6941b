#include "io/file/json_lines.h"

#include <simdjson.h>

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/text.h"
#include "core/utf8.h"

// simdjson's On Demand parser, since its tree refuses what real corpora hold in fields that nobody reads: Python's NaN,
// integers of any size, and halves of surrogate pairs.
namespace cinch::io {
namespace {

namespace ondemand = simdjson::ondemand;
using Value = nlohmann::json;

constexpr int kMostRecordDepth = 128;

// A byte-order mark starts each file that was appended to another.
bool is_blank(char32_t code) { return is_white_space(code) || code == 0xfeff; }

// A JSON string with \ufffd for each escape that is half of a surrogate pair.
std::string without_lone_surrogates(std::string string, InvalidUtf8 invalid) {
  const auto is_surrogate_at = [&](size_t at, unsigned first, unsigned last) {
    unsigned unit = 0;
    if (at + 6 <= string.size() && string.compare(at, 2, "\\u") == 0) {
      std::from_chars(&string[at + 2], &string[at + 6], unit, 16);
    }
    return first <= unit && unit <= last;
  };
  for (size_t at = 0; (at = string.find('\\', at)) != std::string::npos; at += 2) {
    if (is_surrogate_at(at, 0xd800, 0xdbff) && is_surrogate_at(at + 6, 0xdc00, 0xdfff)) {
      at += 6;
    } else if (is_surrogate_at(at, 0xd800, 0xdfff)) {
      if (invalid == InvalidUtf8::Refuse) {
        throw InputError("{} is half of a character; mend the line, or for `cinch data prepare` pass --replace-invalid",
                         string.substr(at, 6));
      }
      string.replace(at + 2, 4, "fffd");
    }
  }
  return string;
}

Value string_of(ondemand::value value, bool is_read, InvalidUtf8 invalid) {
  const std::string_view token = value.raw_json_token();
  std::string_view text;
  if (value.get_string().get(text) == simdjson::SUCCESS) return is_read ? Value(text) : Value();
  simdjson::dom::parser parser;
  text = parser.parse(without_lone_surrogates(std::string(token), is_read ? invalid : InvalidUtf8::Replace));
  return is_read ? Value(text) : Value();
}

// A number or a constant. NaN and Infinity give null.
Value scalar_of(std::string_view token, bool is_read) {
  token = token.substr(0, token.find_first_of(" \t"));
  double number = 0;
  const bool is_number = !token.empty() && std::from_chars(token.begin(), token.end(), number).ptr == token.end();
  if (!is_number && token != "true" && token != "false" && token != "null") {
    throw InputError("`{}` is not a JSON value; mend or remove the line", printable(token));
  }
  return is_read && Value::accept(token) ? Value::parse(token) : Value();
}

// Null unless `is_read`.
Value value_of(ondemand::value value, int depth, bool is_read, InvalidUtf8 invalid) {
  const std::string_view token = value.raw_json_token();
  if (token.starts_with('"')) return string_of(value, is_read, invalid);
  if (!token.starts_with('[') && !token.starts_with('{')) return scalar_of(token, is_read);
  if (depth == kMostRecordDepth) throw InputError("the record nests deeper than the limit of {}", kMostRecordDepth);
  Value tree = !is_read ? Value() : token.starts_with('[') ? Value::array() : Value::object();
  if (token.starts_with('[')) {
    for (const ondemand::value item : value.get_array()) {
      Value child = value_of(item, depth + 1, is_read, invalid);
      if (is_read) tree.push_back(std::move(child));
    }
    return tree;
  }
  for (ondemand::field field : value.get_object()) {
    Value unread;
    Value& child = is_read ? tree[std::string(field.unescaped_key().value())] : unread;
    child = value_of(field.value(), depth + 1, is_read, invalid);
  }
  return tree;
}

// The same as text, as it stands in the line.
Value json_text_of(ondemand::value value, ondemand::document& document, InvalidUtf8 invalid) {
  std::string_view text = value.raw_json_token();
  value_of(value, 1, false, invalid);
  if (text.starts_with('[') || text.starts_with('{')) text = {text.data(), document.current_location().value()};
  text = trim_right(text);
  return text == "null" ? Value() : Value(without_lone_surrogates(std::string(text), invalid));
}

// The parser may read SIMDJSON_PADDING bytes beyond the line. It and `record` are used again, which saves allocating.
void parse_record(std::string_view line, const RecordOptions& options, Value& record) try {
  thread_local ondemand::parser parser;
  if (line.starts_with('[')) {
    throw InputError("this is a JSON array, not an object on each line; convert the file with `jq -c '.[]'`");
  }
  if (!line.starts_with('{')) {
    throw InputError(
        "'{}' is not a JSON object; mend or remove the line. For plain text, `cinch data prepare` takes "
        "--format text",
        printable(line));
  }
  ondemand::document document = parser.iterate(line, line.size() + simdjson::SIMDJSON_PADDING);
  record.clear();
  for (ondemand::field field : document.get_object()) {
    const std::string_view key = field.unescaped_key();
    const bool is_json = options.wants_json(key);
    const bool is_named = is_json || std::ranges::any_of(options.fields, [&](const std::string& name) {
                            return name == key || !path_within(key, name).empty();
                          });
    const auto [entry, is_new] = record.emplace(key, nullptr);
    if (is_named && !is_new)
      throw InputError(R"(the field "{}" is there twice; mend or remove the line)", printable(key));
    *entry = is_json ? json_text_of(field.value(), document, options.invalid)
                     : value_of(field.value(), 1, is_named || options.fields.empty(), options.invalid);
  }
  if (document.current_location().error() == simdjson::SUCCESS)
    throw simdjson::simdjson_error(simdjson::TRAILING_CONTENT);
} catch (const simdjson::simdjson_error& error) {
  if (error.error() == simdjson::MEMALLOC) throw std::bad_alloc();
  throw InputError(
      "'{}' is not one whole JSON object ({}); mend or remove the line. The file may be cut short, or its records not "
      "be one to a line (`jq -c`)",
      printable(line), error.what());
}

}  // namespace

int64_t parse_records(Lines lines, const RecordOptions& options, const VisitRecord& visit, int64_t limit) {
  const size_t size = lines.text.size();
  std::string_view rest(lines.text.append(simdjson::SIMDJSON_PADDING, ' ').data(), size);
  Value record = Value::object();
  int64_t count = 0;
  for (int64_t number = lines.first; !rest.empty() && count < limit; ++number) {
    const std::string_view line = trim_left(take_line(rest), is_blank);
    if (line.empty()) continue;
    try {
      parse_record(line, options, record);
      visit(record, number);
      ++count;
    } catch (const InputError& error) {
      throw InputError("{}, line {}: {}", lines.file, number, error.what());
    }
  }
  return count;
}

void read_records(const fs::path& path, const VisitRecord& visit, int64_t limit, const RecordOptions& options) {
  TextInput input({path, options.invalid});
  int64_t count = 0;
  while (count < limit) {
    std::optional<Lines> lines = input.next_lines(0);
    if (!lines) break;
    count += parse_records(*std::move(lines), options, visit, limit - count);
  }
  if (count == 0) throw InputError("{} holds no records; give one on each line", path.string());
}

}  // namespace cinch::io
