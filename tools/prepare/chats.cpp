#include "tools/prepare/chats.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "io/file/json_lines.h"
#include "io/file/parquet.h"
#include "tools/chat/chat_template.h"
#include "tools/prepare/corpus.h"

namespace cinch::tools::data {
namespace {

// Null if the file has none, or cannot be read twice. Any fault is left for the reading proper to report.
nlohmann::json first_record(const std::string& path, const std::string& field, const PrepareRequest& request) {
  struct Enough : std::exception {};
  const io::RecordOptions options{{"text"}, InvalidUtf8::Replace, {field}};
  nlohmann::json first;
  const auto take = [&](nlohmann::json& record, int64_t /*number*/) {
    first = std::move(record);
    throw Enough();
  };
  const int64_t size = size_of({path});
  const Format format = format_of(request, path);
  if (size == 0 || format == Format::Text) return first;
  try {
    if (format == Format::Parquet) {
      io::parquet_module().read({path, {0, size}, options, 1, {}},
                                [&](const io::RecordBatch& rows) { rows.visit(take); });
    } else {
      io::read_records(path, take, 1, options);
    }
  } catch (const Enough&) {
    return first;
  } catch (const InputError&) {
    return first;
  }
  return first;
}

// A table may keep `messages` as a string of JSON. Under another name, that would be text.
bool has_messages(const nlohmann::json& record, const std::string& field) {
  if (!record.contains(field) || !record[field].is_string()) return false;
  const auto& json = record[field].get_ref<const std::string&>();
  if (field == "messages") return json.starts_with('[') || json.starts_with("\"[{");
  return json.starts_with('[') && json.find("\"role\"") != std::string::npos;
}

}  // namespace

bool holds_chats(const PrepareRequest& request) {
  if (request.has_prompts()) return false;
  const std::string field = request.field.empty() ? "messages" : request.field;
  for (const std::string& path : request.files) {
    const nlohmann::json record = first_record(path, field, request);
    if (record.is_null()) continue;
    const bool is_chat = has_messages(record, field);
    if (!request.field.empty() || !is_chat || !record.contains("text")) return is_chat;
    fmt::print(stderr, "note: the records' \"text\" is read; for their \"messages\", pass --field messages\n");
    return false;
  }
  return request.field == "messages";
}

TextBatch tokenized_chats(const io::RecordBatch& records, Format format, const PrepareRequest& request) {
  TextBatch batch;
  std::vector<chat::Record> chats;
  records.visit([&](const nlohmann::json& record, int64_t number) {
    const bool is_missing =
        format == Format::Parquet && record.contains(request.field) && record[request.field].is_null();
    batch.tally.empty_records += is_missing ? 1 : 0;
    if (!is_missing) chats.push_back(chat::record_of(record, records.place(number), request.field));
  });
  for (const chat::Chat& chat : request.chats->apply(chats)) {
    if (chat.targets.empty()) {
      ++batch.tally.empty_records;
      continue;
    }
    const size_t start = batch.ids.size();
    batch.ids.insert(batch.ids.end(), chat.ids.begin(), chat.ids.end());
    for (const Range turn : chat.targets) {
      batch.parts.push_back({.end = start + turn.begin});
      batch.parts.push_back({.end = start + turn.end, .is_target = true});
    }
    batch.parts.push_back({.end = batch.ids.size(), .ends_document = true});
  }
  return batch;
}

}  // namespace cinch::tools::data
