#pragma once

#include <charconv>
#include <optional>
#include <string_view>

namespace cinch {

// Nothing unless the whole text is a number that the type can hold.
template <typename Number>
std::optional<Number> parse_number(std::string_view text) {
  Number value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && end == text.end() ? std::optional(value) : std::nullopt;
}

}  // namespace cinch
