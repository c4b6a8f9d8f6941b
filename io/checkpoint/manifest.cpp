#include "io/checkpoint/manifest.h"

#include <algorithm>
#include <functional>

#include "core/error.h"
#include "core/text.h"
#include "io/file/checksum.h"
#include "io/file/json.h"

namespace cinch::io {

CINCH_TO_JSON(RunPosition, step, updates, skipped_in_a_row, sequences, tokens)

namespace {

// Settings escape the bytes that are not UTF-8, which JSON demands. Other names are only shown.
std::string compact(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

// The checksum is the last member. It covers the bytes before it, so no JSON library's spelling of a number matters.
constexpr std::string_view kChecksumKey = R"(,"manifest_checksum":")";

std::string sealed(std::string_view members) {
  return fmt::format("{}{}{}\"}}\n", members, kChecksumKey, hexadecimal(checksum(std::as_bytes(std::span(members)))));
}

// As text: a tree of a hundred thousand pieces takes seconds to build.
std::string encode(const std::vector<StoredBox>& pieces) {
  const auto quoted = [](const std::string& text) {
    const auto is_plain = [](char letter) { return letter >= ' ' && letter <= '~' && letter != '"' && letter != '\\'; };
    return std::all_of(text.begin(), text.end(), is_plain) ? '"' + text + '"' : compact(text);
  };
  std::string list;
  for (const StoredBox& piece : pieces) {
    const auto& [rows, cols] = piece.box;
    fmt::format_to(
        std::back_inserter(list),
        R"({}{{"state":{},"tensor":{},"rows":[{},{}],"cols":[{},{}],"file":{},"dataset":{},{}"checksum":{}}})",
        list.empty() ? "" : ",", quoted(piece.state), quoted(piece.tensor), rows.begin, rows.end, cols.begin, cols.end,
        quoted(piece.file), quoted(piece.dataset()),
        piece.is_packed() ? fmt::format(R"("pack":{},"offset":{},)", piece.pack, piece.offset) : "",
        quoted(piece.checksum));
  }
  return list;
}

std::vector<StoredBox> decode_pieces(const Json& list) {
  const auto range = [](const Json& pair) { return Range{integer_in(pair.at(0)), integer_in(pair.at(1))}; };
  std::vector<StoredBox> pieces;
  for (const Json& piece : list) {
    pieces.push_back({piece.at("state"), piece.at("tensor"), Box{range(piece.at("rows")), range(piece.at("cols"))},
                      piece.at("file"), piece.at("checksum")});
    if (!piece.contains("pack")) continue;
    pieces.back().pack = integer_in(piece.at("pack"));
    pieces.back().offset = integer_in(piece.at("offset"));
  }
  return pieces;
}

Manifest decode(const Json& json) {
  const auto count = [&](const char* key) { return integer_in(json.at(key)); };
  Manifest manifest{
      .position = {count("step"), count("updates"), count("skipped_in_a_row"), count("sequences"), count("tokens")},
      .ranks = count("ranks"),
      .settings = json.at("settings"),
      .plan = json.at("plan").dump(),
      .data_checksum = json.at("data_checksum"),
      .pieces = decode_pieces(json.at("pieces"))};
  for (const Json& tensor : json.at("tensors")) {
    manifest.tensors.push_back({tensor.at("name"), integers_in(tensor.at("shape"))});
  }
  if (json.contains("data")) manifest.data = data_record_from_json(json.at("data").dump());
  return manifest;
}

// The checksum shows only that a manifest is as it was written, and other programs may write one.
void check_counts(const Manifest& manifest, const std::string& source) {
  const auto& [step, updates, skipped, sequences, tokens] = manifest.position;
  if (std::min({step, updates, skipped, sequences, tokens}) >= 0 && Range{1, INT32_MAX}.contains(manifest.ranks))
    return;
  throw InputError("{} is damaged: its position or its count of ranks is out of range", source);
}

void check_pieces(const Manifest& manifest, const std::string& source) {
  constexpr int64_t kMostValues = int64_t{1} << 48;
  std::map<std::string_view, Box> wholes;
  for (const TensorShape& tensor : manifest.tensors) {
    const Box whole = tensor.dims.size() == 1 || tensor.dims.size() == 2 ? tensor.whole() : Box{};
    if (whole.empty() || whole.rows.size() > kMostValues / whole.cols.size()) {
      throw InputError("{} is damaged: {} has the shape {}", source, printable(tensor.name), as_list(tensor.dims));
    }
    wholes[tensor.name] = whole;
  }
  int64_t values = 0;
  for (const StoredBox& piece : manifest.pieces) {
    const auto whole = wholes.find(piece.tensor);
    if (whole == wholes.end() || piece.box.empty() || !whole->second.contains(piece.box)) {
      throw InputError("{} is damaged: {} is no part of a tensor", source, printable(piece.name()));
    }
    if (piece.is_packed() && (piece.offset < 0 || piece.offset > kPackValues - piece.box.size())) {
      throw InputError("{} is damaged: {} lies outside its pack", source, printable(piece.name()));
    }
    values += piece.box.size();
    if (values > 256 * kMostValues) throw InputError("{} is damaged: its pieces are larger than any disk", source);
    if (piece.file.find('/') != std::string::npos) {
      throw InputError("{} is damaged: the shard {} is outside its folder", source, printable(piece.file));
    }
  }
}

}  // namespace

std::string pack_name(int64_t pack) { return fmt::format("/packs/{}", pack); }

std::string StoredBox::name() const {
  return fmt::format("/{}/{}/{}_{}", state, tensor, box.rows.begin, box.cols.begin);
}

PieceIndex index_pieces(const Manifest& manifest) {
  PieceIndex index;
  for (const StoredBox& piece : manifest.pieces) index[{piece.state, piece.tensor}].push_back(&piece);
  return index;
}

int64_t stored_bytes(const Manifest& manifest) {
  int64_t bytes = 0;
  for (const StoredBox& piece : manifest.pieces) bytes += piece.bytes();
  return bytes;
}

int format_of(const Manifest& manifest) {
  return std::any_of(manifest.pieces.begin(), manifest.pieces.end(), std::mem_fn(&StoredBox::is_packed)) ? 2 : 1;
}

std::string to_json(const Manifest& manifest) {
  Json tensors = Json::array();
  for (const TensorShape& tensor : manifest.tensors) tensors.push_back({{"name", tensor.name}, {"shape", tensor.dims}});
  Json json = {{"format", format_of(manifest)}};
  json.update(manifest.position);
  json.update({{"data_checksum", manifest.data_checksum},
               {"ranks", manifest.ranks},
               {"settings", manifest.settings},
               {"plan", parse_json(manifest.plan)},
               {"tensors", std::move(tensors)}});
  if (manifest.data) json["data"] = parse_json(to_json(*manifest.data));
  std::string members = compact(json);
  members.pop_back();
  return sealed(members + R"(,"pieces":[)" + encode(manifest.pieces) + "]");
}

Manifest manifest_from_json(std::string_view text, const std::string& source) {
  try {
    const Json json = parse_json(text);
    const int64_t format = integer_in(json.at("format"));
    const bool is_known = format >= 1 && format <= kCheckpointFormat;
    // A flipped bit in the format's number is damage too, so a checksum counts in any format that has one.
    const size_t seal = text.rfind(kChecksumKey);
    if ((seal != std::string_view::npos || is_known) && text != sealed(text.substr(0, seal))) {
      throw InputError("{} is damaged or was edited: it fails its checksum", source);
    }
    if (!is_known) {
      throw NewerFormatError("{} is in checkpoint format {}, and this cinch reads formats up to {}; use a newer cinch",
                             source, format, kCheckpointFormat);
    }
    Manifest manifest = decode(json);
    check_counts(manifest, source);
    check_pieces(manifest, source);
    return manifest;
  } catch (const Json::exception& error) {
    throw InputError("{} is damaged: {}", source, printable(error.what()));
  }
}

}  // namespace cinch::io
