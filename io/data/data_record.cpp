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

Json encode(const SourceIdentity& identity) {
  return {{"fingerprint", identity.fingerprint}, {"tokens", identity.tokens}};
}

SourceIdentity decode_identity(const Json& json) { return {json.at("fingerprint"), count_at(json, "tokens")}; }

Json encode(const StreamProgress& stream) {
  Json json = encode(stream.identity);
  json["permutation"] = stream.permutation;
  json["read"] = stream.read;
  if (const std::optional<JoinedOrder>& list = stream.joined) {
    json["joined"] = {{"permutation", list->permutation},
                      {"sequences", list->sequences},
                      {"read", list->read},
                      {"first_token", list->first_token}};
  }
  for (const SourceIdentity& part : stream.parts) json["parts"].push_back(encode(part));
  return json;
}

StreamProgress decode_stream(const Json& json) {
  StreamProgress stream{decode_identity(json), count_at(json, "permutation", StreamProgress::kUnmixed),
                        count_at(json, "read")};
  if (json.contains("joined")) {
    const Json& list = json.at("joined");
    stream.joined = {count_at(list, "permutation", StreamProgress::kUnmixed), count_at(list, "sequences", 1),
                     count_at(list, "read"), count_at(list, "first_token")};
  }
  for (const Json& part : json.value("parts", Json::array())) stream.parts.push_back(decode_identity(part));
  return stream;
}

}  // namespace

std::string to_json(const DataRecord& record) {
  Json streams = Json::array();
  for (const StreamProgress& stream : record.streams) streams.push_back(encode(stream));
  Json files = Json::array();
  for (const auto& [fingerprint, tokens] : record.files) files.push_back(encode(SourceIdentity{fingerprint, tokens}));
  return Json{{"valid_checksum", record.valid_checksum},
              {"first_step", record.first_step},
              {"unscreened", record.is_unscreened},
              {"streams", std::move(streams)},
              {"files", std::move(files)}}
      .dump();
}

DataRecord data_record_from_json(std::string_view text) {
  const Json json = parse_json(text);
  DataRecord record{json.at("valid_checksum"), count_at(json, "first_step"), json.at("unscreened")};
  for (const Json& stream : json.at("streams")) record.streams.push_back(decode_stream(stream));
  for (const Json& file : json.at("files")) record.files[file.at("fingerprint")] = count_at(file, "tokens");
  return record;
}

}  // namespace cinch::io
