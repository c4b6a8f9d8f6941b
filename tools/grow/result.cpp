#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/text.h"
#include "io/file/json.h"
#include "tools/grow/grow.h"

namespace cinch::tools::grow {
namespace {

constexpr int kFormat = 1;

struct Size {
  const char* key;
  const char* label;
  int64_t Layer::*member;
};
constexpr std::array<Size, 4> kSizes{{{"widths", "width", &Layer::width},
                                      {"units", "MLP units", &Layer::units},
                                      {"heads", "heads", &Layer::heads},
                                      {"kv_heads", "key/value heads", &Layer::kv_heads}}};

std::string extent_of(const std::vector<int64_t>& values) {
  const auto [least, most] = std::minmax_element(values.begin(), values.end());
  return with_commas(*least) + (*least == *most ? "" : " to " + with_commas(*most));
}

io::Json side_json(const GrowResult::Side& side) {
  io::Json json{{"layers", side.shape.layers.size()}, {"width", side.shape.width}};
  for (const Size& size : kSizes) json[size.key] = side.shape.sizes(size.member);
  json["parameters"] = side.parameters;
  json["loss"] = io::or_null(side.loss);
  return json;
}

}  // namespace

std::string result_text(const GrowResult& result) {
  std::string text;
  const auto add_row = [&](const char* label, const auto& cell) {
    text += fmt::format("{:<16}{:>18}{:>18}\n", label, cell(result.before), cell(result.after));
  };
  using Side = GrowResult::Side;
  add_row("", [&](const Side& side) { return &side == &result.before ? "before" : "after"; });
  add_row("layers", [](const Side& side) { return side.shape.layers.size(); });
  for (const Size& size : kSizes) {
    if (result.before.shape.layers.front().*size.member == 0) continue;
    add_row(size.label, [&](const Side& side) { return extent_of(side.shape.sizes(size.member)); });
  }
  add_row("parameters", [](const Side& side) { return with_commas(side.parameters); });
  if (!result.before.loss) return text;
  add_row("loss", [](const Side& side) { return fmt::format("{:.6f}", *side.loss); });
  return text + fmt::format("The loss is over {} of {}.\n", counted(result.sequences, "sequence"), result.data);
}

std::string result_json(const GrowResult& result) {
  const io::Json json{{"format", kFormat},
                      {"checkpoint", result.checkpoint.string()},
                      {"step", result.step},
                      {"data", result.before.loss ? io::Json(result.data) : io::Json()},
                      {"sequences", result.sequences},
                      {"before", side_json(result.before)},
                      {"after", side_json(result.after)}};
  return json.dump(-1, ' ', false, io::Json::error_handler_t::replace) + "\n";
}

}  // namespace cinch::tools::grow
