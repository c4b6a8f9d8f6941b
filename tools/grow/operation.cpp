#include "tools/grow/operation.h"

#include <algorithm>
#include <array>
#include <boost/algorithm/string.hpp>

#include "core/error.h"
#include "core/parse_number.h"
#include "core/text.h"
#include "core/transformed.h"

namespace cinch::tools::grow {
namespace {

// No setting allows more of anything.
constexpr int64_t kMostAmount = 1 << 20;

constexpr std::array<Operator, 9> kOperators{{
    {"--glue", "LAYERS", glue, Operator::kNone,
     "Join each of these layers with the next; `all` joins 0 with 1, 2 with 3, ..."},
    {"--split", "LAYERS[:UNITS[:HEADS]]", split, Operator::kNone,
     "Cut each in two; the first part gets so many MLP units and query heads (default: half)"},
    {"--append-layers", "LAYERS:N", append_layers, Operator::kNone,
     "Add N layers after each, of its shape, as in last:4"},
    {"--append-units", "LAYERS:N", append_channels, Operator::kUnits,
     "Add N units to the MLP of each, or to each of its experts"},
    {"--append-heads", "LAYERS:N", append_channels, Operator::kHeads,
     "Add N query heads to each, with their keys and values"},
    {"--clone-channels", "", clone_channels, Operator::kBoth, "Double all MLP units and heads"},
    {"--clone-units", "", clone_channels, Operator::kUnits, "Double only the MLP units"},
    {"--clone-heads", "", clone_channels, Operator::kHeads, "Double only the heads"},
    {"--clone-stream", "", clone_stream, Operator::kNone, "Double the width of the stream, in every layer"},
}};

}  // namespace

std::span<const Operator> operators() { return kOperators; }

std::string Operation::name() const { return kind.flag + (value.empty() ? "" : " " + printable(value)); }

void Operation::refuse(const std::string& problem) const { throw InputError("{}: {}", name(), problem); }

std::vector<bool> Operation::layers(int64_t count) const {
  std::vector<bool> named(count, names_all());
  if (names_all()) return named;
  const auto layer = [&](std::string_view word) {
    const int64_t index = word == "last" ? count - 1 : parse_number<int64_t>(word).value_or(-1);
    if (index < 0) refuse(fmt::format("expected {}, with layers such as 3, 0,2, 4-7, last or all", kind.form));
    if (index >= count) refuse(fmt::format("there is no layer {}; at this point they are 0 to {}", index, count - 1));
    return index;
  };
  std::vector<std::string> items;
  boost::split(items, value.substr(0, value.find(':')), boost::is_any_of(","));
  for (const std::string& item : items) {
    const size_t dash = item.find('-');
    const int64_t first = layer(item.substr(0, dash));
    const int64_t last = dash == std::string::npos ? first : layer(item.substr(dash + 1));
    if (last < first) refuse(fmt::format("the range runs backwards; write {}-{}", last, first));
    std::fill(named.begin() + first, named.begin() + last + 1, true);
  }
  return named;
}

std::vector<int64_t> Operation::amounts() const {
  const std::string_view form = kind.form;
  std::vector<std::string> parts;
  boost::split(parts, value, boost::is_any_of(":"));
  parts.erase(parts.begin());
  if (std::ssize(parts) > std::ranges::count(form, ':') ||
      std::ssize(parts) < std::ranges::count(form.substr(0, form.find('[')), ':')) {
    refuse(fmt::format("expected {}", form));
  }
  return transformed(parts, [&](const std::string& part) {
    const int64_t amount = parse_number<int64_t>(part).value_or(0);
    if (amount >= 1 && amount <= kMostAmount) return amount;
    refuse(fmt::format("expected {}, with amounts from 1 to {}", form, with_commas(kMostAmount)));
  });
}

}  // namespace cinch::tools::grow
