#include <map>

#include "core/table.h"
#include "core/text.h"
#include "core/transformed.h"
#include "io/checkpoint/safetensors.h"
#include "io/file/json.h"
#include "tools/checkpoint/inspect.h"

namespace cinch::tools {
namespace {

using io::Json;

// Over all states.
std::map<std::string, int64_t> count_pieces(const io::Manifest& manifest) {
  std::map<std::string, int64_t> counts;
  for (const io::StoredBox& piece : manifest.pieces) ++counts[piece.tensor];
  return counts;
}

// Plans of earlier releases lack some of the keys.
Json layout_of(const io::Manifest& manifest) {
  const Json plan = io::parse_json(manifest.plan);
  Json layout = {{"ranks", manifest.ranks}};
  for (const char* key : {"pipeline", "tensor", "replicas", "expert", "schedule", "vocab", "device", "precision"}) {
    if (plan.contains(key)) layout[key] = plan[key];
  }
  return layout;
}

std::string layout_text(const io::Manifest& manifest) {
  std::vector<std::string> parts;
  const Json layout = layout_of(manifest);
  for (const auto& item : layout.items()) {
    const Json& value = item.value();
    parts.push_back(item.key() + " " + (value.is_string() ? printable(value.get<std::string>()) : value.dump()));
  }
  return join(parts, ", ");
}

// One tensor, or the same one of all the experts of a layer.
struct TensorGroup {
  std::string name;
  std::vector<int64_t> dims;
  int64_t tensors = 0;
  int64_t pieces = 0;
};

std::string without_expert(std::string name) {
  constexpr std::string_view kMark = ".experts.";
  const size_t mark = name.find(kMark);
  if (mark == std::string::npos) return name;
  const size_t number = mark + kMark.size();
  return name.replace(number, name.find('.', number) - number, "*");
}

std::vector<TensorGroup> group_experts(const io::Manifest& manifest) {
  std::map<std::string, int64_t> pieces = count_pieces(manifest);
  std::map<std::pair<std::string, std::vector<int64_t>>, size_t> indices;
  std::vector<TensorGroup> groups;
  for (const TensorShape& tensor : manifest.tensors) {
    const std::string name = without_expert(tensor.name);
    const auto [index, is_new] = indices.try_emplace({name, tensor.dims}, groups.size());
    if (is_new) groups.push_back({name, tensor.dims});
    groups[index->second].tensors += 1;
    groups[index->second].pieces += pieces[tensor.name];
  }
  return groups;
}

std::string tensor_table(const io::Manifest& manifest) {
  std::vector<std::vector<std::string>> lines{{"tensor", "shape", "pieces"}};
  for (const TensorGroup& group : group_experts(manifest)) {
    lines.push_back({printable(group.name) + (group.tensors > 1 ? fmt::format(" ({})", group.tensors) : ""),
                     as_list(group.dims), with_commas(group.pieces)});
  }
  return as_table(lines, {2, 3});
}

}  // namespace

// The table comes first, so that the rest is what stays on the screen.
std::string inspection_text(const Inspection& inspection) {
  std::string text = inspection.manifest ? tensor_table(*inspection.manifest) + "\n" : "";
  const auto add = [&](const char* label, const std::string& line) { text += fmt::format("{:<12}{}\n", label, line); };
  add("checkpoint", inspection.checkpoint.string());
  if (inspection.manifest) {
    const io::Manifest& manifest = *inspection.manifest;
    const io::RunPosition& position = manifest.position;
    add("step", fmt::format("{}, after {} and {}", position.step, counted(position.updates, "update"),
                            counted(position.tokens, "token")));
    add("layout", layout_text(manifest));
    add("states", join(inspection.states, ", "));
    add("size", fmt::format("{} in {}; {} in {}", counted(io::count_values(manifest.tensors), "parameter"),
                            counted(std::ssize(manifest.tensors), "tensor"), as_bytes(io::stored_bytes(manifest)),
                            counted(std::ssize(manifest.pieces), "piece")));
  }
  const auto others = transformed(inspection.others, [](const auto& other) { return other.filename().string(); });
  add("others", others.empty() ? "none" : join(others, ", "));
  for (const std::string& fault : inspection.damage) add("damage", fault);
  if (inspection.damage.empty()) {
    add("verified", inspection.verified ? "every checksum holds, and the pieces cover each tensor once"
                                        : "only the manifest; no shard was read");
  }
  return text;
}

std::string inspection_json(const Inspection& inspection) {
  Json json = {{"checkpoint", inspection.checkpoint.string()},
               {"other_checkpoints", inspection.others},
               {"verified", inspection.verified},
               {"damage", inspection.damage}};
  if (inspection.manifest) {
    const io::Manifest& manifest = *inspection.manifest;
    json.update({{"format", io::format_of(manifest)},
                 {"step", manifest.position.step},
                 {"updates", manifest.position.updates},
                 {"sequences", manifest.position.sequences},
                 {"tokens", manifest.position.tokens},
                 {"layout", layout_of(manifest)},
                 {"states", inspection.states},
                 {"parameters", io::count_values(manifest.tensors)},
                 {"bytes", io::stored_bytes(manifest)},
                 {"pieces", manifest.pieces.size()},
                 {"tensors", Json::array()}});
    std::map<std::string, int64_t> pieces = count_pieces(manifest);
    for (const TensorShape& tensor : manifest.tensors) {
      json["tensors"].push_back({{"name", tensor.name}, {"shape", tensor.dims}, {"pieces", pieces[tensor.name]}});
    }
  }
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace cinch::tools
