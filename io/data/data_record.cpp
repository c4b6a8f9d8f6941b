#include "io/data/data_record.h"

#include "io/file/json.h"

namespace cinch::io {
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

}  // namespace

CINCH_TO_JSON(SourceIdentity, fingerprint, tokens)
CINCH_TO_JSON(JoinedOrder, permutation, sequences, read, first_token)

static void to_json(Json& json, const StreamProgress& stream) {
  json = stream.identity;
  json["permutation"] = stream.permutation;
  json["read"] = stream.read;
  if (stream.joined) json["joined"] = *stream.joined;
  if (!stream.parts.empty()) json["parts"] = stream.parts;
}

static void from_json(const Json& json, SourceIdentity& identity) {
  identity = {json.at("fingerprint"), count_at(json, "tokens")};
}

static void from_json(const Json& json, StreamProgress& stream) {
  stream = {json.get<SourceIdentity>(), count_at(json, "permutation", StreamProgress::kUnmixed),
            count_at(json, "read")};
  if (json.contains("joined")) {
    const Json& list = json.at("joined");
    stream.joined = {count_at(list, "permutation", StreamProgress::kUnmixed), count_at(list, "sequences", 1),
                     count_at(list, "read"), count_at(list, "first_token")};
  }
  if (json.contains("parts")) json.at("parts").get_to(stream.parts);
}

std::string to_json(const DataRecord& record) {
  Json files = Json::array();
  for (const auto& [fingerprint, tokens] : record.files) files.push_back(SourceIdentity{fingerprint, tokens});
  return Json{{"valid_checksum", record.valid_checksum},
              {"first_step", record.first_step},
              {"unscreened", record.is_unscreened},
              {"streams", record.streams},
              {"files", std::move(files)}}
      .dump();
}

DataRecord data_record_from_json(std::string_view text) {
  const Json json = parse_json(text);
  DataRecord record{json.at("valid_checksum"), count_at(json, "first_step"), json.at("unscreened")};
  json.at("streams").get_to(record.streams);
  for (const Json& file : json.at("files")) record.files[file.at("fingerprint")] = count_at(file, "tokens");
  return record;
}

}  // namespace cinch::io
