#include "tools/grow/operation.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/parse_number.h"
#include "core/text.h"

namespace cinch::tools::grow {
namespace {

// No setting allows more of anything.
constexpr int64_t kMostAmount = 1 << 20;

// In the order of Kind.
constexpr std::array<Spelling, 9> kSpellings{{
    {Kind::Glue, "--glue", "LAYERS", "Join each of these layers with the next; `all` joins 0 with 1, 2 with 3, ..."},
    {Kind::Split, "--split", "LAYERS[:UNITS[:HEADS]]",
     "Cut each in two; the first part gets so many MLP units and query heads (default: half)"},
    {Kind::AppendLayers, "--append-layers", "LAYERS:N", "Add N layers after each, of its shape, as in last:4"},
    {Kind::AppendUnits, "--append-units", "LAYERS:N", "Add N units to the MLP of each, or to each of its experts"},
    {Kind::AppendHeads, "--append-heads", "LAYERS:N", "Add N query heads to each, with their keys and values"},
    {Kind::CloneChannels, "--clone-channels", "", "Double all MLP units and heads"},
    {Kind::CloneUnits, "--clone-units", "", "Double only the MLP units"},
    {Kind::CloneHeads, "--clone-heads", "", "Double only the heads"},
    {Kind::CloneStream, "--clone-stream", "", "Double the width of the stream, in every layer"},
}};

const Spelling& spelling_of(Kind kind) { return kSpellings.at(static_cast<size_t>(kind)); }

std::vector<std::string_view> split_at(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (size_t at = 0; (at = text.find(separator)) != std::string_view::npos; text.remove_prefix(at + 1)) {
    parts.push_back(text.substr(0, at));
  }
  parts.push_back(text);
  return parts;
}

}  // namespace

std::span<const Spelling> spellings() { return kSpellings; }

void Operation::refuse(const std::string& problem) const {
  throw InputError("{}{}: {}", spelling_of(kind).flag, value.empty() ? "" : " " + printable(value), problem);
}

bool Operation::names_all() const { return split_at(value, ':').front() == "all"; }

std::vector<bool> Operation::layers(int64_t count) const {
  std::vector<bool> named(count, names_all());
  if (names_all()) return named;
  const auto layer = [&](std::string_view word) {
    const int64_t index = word == "last" ? count - 1 : parse_number<int64_t>(word).value_or(-1);
    if (index < 0)
      refuse(fmt::format("expected {}, with layers such as 3, 0,2, 4-7, last or all", spelling_of(kind).form));
    if (index >= count) refuse(fmt::format("there is no layer {}; at this point they are 0 to {}", index, count - 1));
    return index;
  };
  for (const std::string_view item : split_at(split_at(value, ':').front(), ',')) {
    const size_t dash = item.find('-');
    const int64_t first = layer(item.substr(0, dash));
    const int64_t last = dash == std::string_view::npos ? first : layer(item.substr(dash + 1));
    if (last < first) refuse(fmt::format("the range runs backwards; write {}-{}", last, first));
    std::fill(named.begin() + first, named.begin() + last + 1, true);
  }
  return named;
}

std::vector<int64_t> Operation::amounts() const {
  const std::string_view form = spelling_of(kind).form;
  const std::vector<std::string_view> parts = split_at(value, ':');
  if (parts.size() > split_at(form, ':').size() ||
      parts.size() < split_at(form.substr(0, form.find('[')), ':').size()) {
    refuse(fmt::format("expected {}", form));
  }
  std::vector<int64_t> found(parts.size() - 1);
  for (size_t i = 0; i < found.size(); ++i) {
    found[i] = parse_number<int64_t>(parts[i + 1]).value_or(0);
    if (found[i] < 1 || found[i] > kMostAmount) {
      refuse(fmt::format("expected {}, with amounts from 1 to {}", form, with_commas(kMostAmount)));
    }
  }
  return found;
}

}  // namespace cinch::tools::grow
