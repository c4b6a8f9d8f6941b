#pragma once

#include <arrow/type_fwd.h>

#include <nlohmann/json.hpp>

#include "core/text_file.h"

// From Arrow's arrays to JSON. Structs and maps become objects, and dates and the like strings.
namespace cinch::io {

nlohmann::json json_at(const arrow::Array& array, int64_t index, InvalidUtf8 invalid);

// As text, with a struct's fields in their order.
std::string json_text_at(const arrow::Array& array, int64_t index, InvalidUtf8 invalid);

}  // namespace cinch::io
