#include "io/checkpoint/manifest.h"

#include <simdjson.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "core/error.h"
#include "core/text.h"
#include "core/transformed.h"
#include "io/file/checksum.h"
#include "io/file/json.h"
#include "io/file/transient_error.h"

namespace cinch::io {

CINCH_TO_JSON(RunPosition, step, updates, skipped_in_a_row, sequences, tokens)
CINCH_TO_JSON(SourceIdentity, fingerprint, tokens)
CINCH_TO_JSON(JoinedOrder, permutation, sequences, read, first_token)

namespace {

struct OutOfRange : Json::exception {
  explicit OutOfRange(const std::string& key) : Json::exception(0, (key + " is out of range").c_str()) {}
};

// Sums of a few such counts do not overflow.
int64_t count_at(const Json& json, const char* key, int64_t least = 0) {
  const int64_t value = integer_in(json.at(key));
  if (value < least || value > int64_t{1} << 60) throw OutOfRange(key);
  return value;
}

Json encode_stream(const StreamProgress& stream) {
  Json json = stream.identity;
  json["permutation"] = stream.permutation;
  json["read"] = stream.read;
  if (stream.joined) json["joined"] = *stream.joined;
  if (!stream.parts.empty()) json["parts"] = stream.parts;
  if (stream.packed > 0) json["packed"] = stream.packed;
  return json;
}

SourceIdentity decode_identity(const Json& json) { return {json.at("fingerprint"), count_at(json, "tokens")}; }

StreamProgress decode_stream(const Json& json) {
  StreamProgress stream{decode_identity(json), count_at(json, "permutation", StreamProgress::kUnmixed),
                        count_at(json, "read")};
  if (json.contains("joined")) {
    const Json& list = json.at("joined");
    stream.joined = {count_at(list, "permutation", StreamProgress::kUnmixed), count_at(list, "sequences", 1),
                     count_at(list, "read"), count_at(list, "first_token")};
  }
  if (json.contains("parts")) stream.parts = transformed(json.at("parts").get<Json::array_t>(), decode_identity);
  if (json.contains("packed")) stream.packed = count_at(json, "packed", 1);
  return stream;
}

Json encode_record(const DataRecord& record) {
  const auto identity = [](const auto& file) { return SourceIdentity{file.first, file.second}; };
  return {{"valid_checksum", record.valid_checksum},
          {"first_step", record.first_step},
          {"unscreened", record.is_unscreened},
          {"cuts_records", record.cuts_records},
          {"streams", transformed(record.streams, encode_stream)},
          {"files", transformed(record.files, identity)}};
}

DataRecord decode_record(const Json& json) {
  DataRecord record{json.at("valid_checksum"), count_at(json, "first_step"), json.at("unscreened"),
                    transformed(json.at("streams").get<Json::array_t>(), decode_stream)};
  record.cuts_records = json.value("cuts_records", true);
  for (const Json& file : json.at("files")) record.files[file.at("fingerprint")] = count_at(file, "tokens");
  return record;
}

// Settings escape the bytes that are not UTF-8, which JSON demands. Other names are only shown.
std::string compact(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

// The checksum is the last member. It covers the bytes before it, so no JSON library's spelling of a number matters.
constexpr std::string_view kChecksumKey = R"(,"manifest_checksum":")";

std::string seal_of(std::string_view members) {
  return fmt::format("{}{}\"}}\n", kChecksumKey, hexadecimal(checksum(std::as_bytes(std::span(members)))));
}

// As text: a tree of a hundred thousand pieces takes seconds to build.
std::string encode_pieces(const std::vector<StoredBox>& pieces) {
  const auto quoted = [](const std::string& text) {
    const auto is_plain = [](char letter) { return letter >= ' ' && letter <= '~' && letter != '"' && letter != '\\'; };
    return std::ranges::all_of(text, is_plain) ? '"' + text + '"' : compact(text);
  };
  std::string list;
  for (const StoredBox& piece : pieces) {
    const auto& [rows, cols] = piece.box;
    list += fmt::format(
        R"({}{{"state":{},"tensor":{},"rows":[{},{}],"cols":[{},{}],"file":{},"dataset":{},{}"checksum":{}}})",
        list.empty() ? "" : ",", quoted(piece.state), quoted(piece.tensor), rows.begin, rows.end, cols.begin, cols.end,
        quoted(piece.file), quoted(piece.dataset()),
        piece.is_packed() ? fmt::format(R"("pack":{},"offset":{},)", piece.pack, piece.offset) : "",
        quoted(piece.checksum));
  }
  return list;
}

Range decode_range(simdjson::ondemand::array list) {
  std::array<int64_t, 2> ends{};
  size_t count = 0;
  for (const int64_t end : list) ends.at(std::min<size_t>(count++, 1)) = end;
  if (count != 2) throw OutOfRange("a piece's box");
  return {ends[0], ends[1]};
}

StoredBox decode_piece(simdjson::ondemand::object members) {
  const auto text = [&](const char* key) { return std::string(std::string_view(members[key])); };
  StoredBox piece{text("state"),
                  text("tensor"),
                  {decode_range(members["rows"]), decode_range(members["cols"])},
                  text("file"),
                  text("checksum")};
  if (auto pack = members["pack"]; pack.error() != simdjson::NO_SUCH_FIELD) {
    piece.pack = int64_t(pack);
    piece.offset = int64_t(members["offset"]);
  }
  return piece;
}

// A manifest's text, in two parts: a tree of a million pieces would take gigabytes.
class ManifestText {
 public:
  explicit ManifestText(std::string_view text) {
    text_.reserve(text.size() + simdjson::SIMDJSON_PADDING);
    document_ = parser_.iterate(text_.append(text), text_.capacity());
  }

  Json without_pieces() {
    const std::string_view all = text_;
    auto list = document_["pieces"];
    if (list.error() == simdjson::NO_SUCH_FIELD) return parse_json(all);
    const std::string_view pieces = simdjson::to_json_string(list.value());
    const size_t begin = pieces.data() - all.data();
    return parse_json(
        fmt::format("{}[]{}", all.substr(0, begin), all.substr(std::min(all.size(), begin + pieces.size()))));
  }

  std::vector<StoredBox> pieces() {
    document_.rewind();
    simdjson::ondemand::array list = document_["pieces"];
    std::vector<StoredBox> found;
    for (const simdjson::ondemand::object piece : list) found.push_back(decode_piece(piece));
    return found;
  }

 private:
  std::string text_;
  simdjson::ondemand::parser parser_;
  simdjson::ondemand::document document_;
};

Manifest decode(const Json& json) {
  const auto count = [&](const char* key) { return integer_in(json.at(key)); };
  Manifest manifest{
      .position = {count("step"), count("updates"), count("skipped_in_a_row"), count("sequences"), count("tokens")},
      .ranks = count("ranks"),
      .settings = json.at("settings"),
      .plan = json.at("plan").dump(),
      .data_checksum = json.at("data_checksum")};
  for (const Json& tensor : json.at("tensors")) {
    manifest.tensors.push_back({tensor.at("name"), integers_in(tensor.at("shape"))});
  }
  if (json.contains("data")) manifest.data = decode_record(json.at("data"));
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
  for (auto& [key, pieces] : index) std::ranges::sort(pieces, {}, &StoredBox::box);
  return index;
}

std::optional<Box> find_overlap(std::span<const StoredBox* const> pieces) {
  for (auto piece = pieces.begin(); piece != pieces.end(); ++piece) {
    const Box& box = (*piece)->box;
    for (auto next = piece + 1; next != pieces.end() && (*next)->box.rows.begin < box.rows.end; ++next) {
      if (const Box common = intersect(box, (*next)->box); !common.empty()) return common;
    }
  }
  return std::nullopt;
}

int64_t stored_bytes(const Manifest& manifest) {
  int64_t bytes = 0;
  for (const StoredBox& piece : manifest.pieces) bytes += piece.bytes();
  return bytes;
}

int format_of(const Manifest& manifest) { return std::ranges::any_of(manifest.pieces, &StoredBox::is_packed) ? 2 : 1; }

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
  if (manifest.data) json["data"] = encode_record(*manifest.data);
  std::string members = compact(json);
  members.pop_back();
  members.append(R"(,"pieces":[)").append(encode_pieces(manifest.pieces)).append("]");
  members += seal_of(members);
  return members;
}

Manifest manifest_from_json(std::string_view text, const std::string& source) {
  try {
    ManifestText parts(text);
    const Json json = parts.without_pieces();
    const int64_t format = integer_in(json.at("format"));
    const bool is_known = format >= 1 && format <= kCheckpointFormat;
    // A flipped bit in the format's number is damage too, so a checksum counts in any format that has one.
    const size_t seal = text.rfind(kChecksumKey);
    if (seal == std::string_view::npos ? is_known : text.substr(seal) != seal_of(text.substr(0, seal))) {
      throw InputError("{} is damaged or was edited: it fails its checksum", source);
    }
    if (!is_known) {
      throw NewerFormatError("{} is in checkpoint format {}, and this cinch reads formats up to {}; use a newer cinch",
                             source, format, kCheckpointFormat);
    }
    Manifest manifest = decode(json);
    manifest.pieces = parts.pieces();
    check_counts(manifest, source);
    check_pieces(manifest, source);
    return manifest;
  } catch (const Json::exception& error) {
    throw InputError("{} is damaged: {}", source, printable(error.what()));
  } catch (const simdjson::simdjson_error& error) {
    if (error.error() == simdjson::MEMALLOC) fail_to_read("read", source, ENOMEM);
    throw InputError("{} is damaged: {}", source, error.what());
  }
}

}  // namespace cinch::io
