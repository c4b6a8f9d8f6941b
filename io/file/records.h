#pragma once

#include <algorithm>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "core/text_file.h"

// A record is a line of JSON Lines or a row of Parquet. Both are given as a JSON object.
namespace cinch::io {

struct RecordOptions {
  // If there are any, only these are read, and the others are given as null. Dots lead into a field, as in meta.text.
  std::vector<std::string> fields;
  InvalidUtf8 invalid = InvalidUtf8::Refuse;  // For what is not Unicode in a field that is read.
  // Top-level fields that are given as a string of their JSON text, which keeps the order of keys. Null stays null.
  std::vector<std::string> as_json;

  bool wants_json(std::string_view key) const { return std::ranges::find(as_json, key) != as_json.end(); }
};

// What follows `key` and a dot in a field's name. Empty if the name does not lead into that key.
inline std::string_view path_within(std::string_view key, std::string_view field) {
  return field.starts_with(key) && field.substr(key.size()).starts_with('.') ? field.substr(key.size() + 1) : "";
}

// Any InputError, the visitor's too, is given the record's file and number: its line or row, from 1.
using VisitRecord = std::function<void(nlohmann::json& record, int64_t number)>;

// Neighbouring records that are read from the file, but not yet parsed.
struct RecordBatch {
  std::string file;
  const char* unit;  // "line" or "row".
  int64_t bytes = 0;
  std::function<void(const VisitRecord&)> visit;  // Once, on any thread.

  std::string place(int64_t number) const { return file + ", " + unit + " " + std::to_string(number); }
};

}  // namespace cinch::io
