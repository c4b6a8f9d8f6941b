#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string_view>
#include <vector>

namespace cinch::io {

using Json = nlohmann::ordered_json;

// Writes a struct as an object of these members, in their order. The library's own macro would sort them.
#define CINCH_TO_JSON(Type, ...)                                                         \
  inline void to_json(::cinch::io::Json& nlohmann_json_j, const Type& nlohmann_json_t) { \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(NLOHMANN_JSON_TO, __VA_ARGS__))             \
  }

template <typename Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

inline bool nests_deeper(std::string_view json, int most) {
  int64_t depth = 0;
  bool in_string = false;
  for (size_t at = 0; at < json.size() && depth <= most; ++at) {
    const char letter = json[at];
    if (letter == '\\') ++at;
    if (letter == '"') in_string = !in_string;
    if (!in_string && (letter == '[' || letter == '{')) ++depth;
    if (!in_string && (letter == ']' || letter == '}')) --depth;
  }
  return depth > most;
}

// Parses untrusted text. Throws Json::exception if it is not JSON, and drops whatever nests deeper than any of our
// formats, since copying or printing a deep tree recurses. An ordered object takes time in the square of its size, and
// a nlohmann::json does not.
template <typename Tree = Json>
Tree parse_json(std::string_view text) {
  constexpr int kMaxDepth = 16;
  // The filter takes time in the square of a list's length, and a manifest may list a hundred thousand pieces.
  if (!nests_deeper(text, kMaxDepth)) return Tree::parse(text);
  return Tree::parse(text,
                     [](int depth, Json::parse_event_t /*event*/, Tree& /*value*/) { return depth <= kMaxDepth; });
}

struct NotAnInteger : Json::exception {
  explicit NotAnInteger(const std::string& value) : Json::exception(0, (value + " is not a 64-bit integer").c_str()) {}
};

// The library's own conversion casts any number, which is undefined for one such as 1e30.
template <typename Tree>
int64_t integer_in(const Tree& value) {
  const bool is_large = value.is_number_unsigned() && value.template get<uint64_t>() > uint64_t{INT64_MAX};
  if (value.is_number_float() || is_large) throw NotAnInteger(value.dump());
  return value.template get<int64_t>();
}

template <typename Tree>
std::vector<int64_t> integers_in(const Tree& list) {
  std::vector<int64_t> values;
  values.reserve(list.size());
  for (const Tree& value : list.template get_ref<const typename Tree::array_t&>()) values.push_back(integer_in(value));
  return values;
}

}  // namespace cinch::io
