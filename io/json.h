#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

namespace cinch::io {

using Json = nlohmann::ordered_json;

// Parses untrusted text. Throws Json::exception if it is not JSON, and drops whatever nests deeper than any of our
// formats, since copying or printing a deep tree recurses.
inline Json parse_json(std::string_view text) {
  constexpr int kMaxDepth = 16;
  return Json::parse(text,
                     [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) { return depth <= kMaxDepth; });
}

}  // namespace cinch::io
