#pragma once

#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "io/file/text_input.h"

// JSON Lines: an object on each line that is not blank. A record may have 1 GiB, and nest 128 deep.
namespace cinch::io {

struct RecordOptions {
  // If there are any, only these are read, and none may be repeated. The others are checked, and given as null.
  std::vector<std::string> fields;
  InvalidUtf8 invalid = InvalidUtf8::Refuse;  // For half of a surrogate pair in a field that is read.
};

// Any InputError, the visitor's too, is given the record's file and line.
using VisitRecord = std::function<void(nlohmann::json& record, int64_t line)>;

// Visits up to `limit` records, and returns how many. Any thread may call it.
int64_t parse_records(Lines lines, const RecordOptions& options, const VisitRecord& visit, int64_t limit = INT64_MAX);

// The same for a whole file, which must hold a record.
void read_records(const fs::path& path, const VisitRecord& visit, int64_t limit = INT64_MAX);

}  // namespace cinch::io
