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
nlohmann::json first_record(const std::string& path, const PrepareRequest& request) {
  struct Enough : std::exception {};
  const io::RecordOptions options{{"text"}, InvalidUtf8::Replace, {"messages"}};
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

// A table may keep them as a string of JSON.
bool has_messages(const nlohmann::json& record) {
  if (!record.contains("messages") || !record["messages"].is_string()) return false;
  const auto& json = record["messages"].get_ref<const std::string&>();
  return json.starts_with('[') || json.starts_with("\"[{");
}

}  // namespace

bool holds_chats(const PrepareRequest& request) {
  const bool is_named = request.field == "messages";
  if (request.has_prompts() || (!is_named && !request.field.empty())) return false;
  for (const std::string& path : request.files) {
    const nlohmann::json record = first_record(path, request);
    if (record.is_null()) continue;
    if (is_named || !has_messages(record) || !record.contains("text")) return has_messages(record);
    fmt::print(stderr, "note: the records' \"text\" is read; for their \"messages\", pass --field messages\n");
    return false;
  }
  return is_named;
}

TextBatch tokenized_chats(const io::RecordBatch& records, Format format, const chat::ChatTemplate& chat_template) {
  TextBatch batch;
  std::vector<chat::Record> chats;
  records.visit([&](const nlohmann::json& record, int64_t number) {
    const bool is_missing = format == Format::Parquet && record.contains("messages") && record["messages"].is_null();
    batch.tally.empty_records += is_missing ? 1 : 0;
    if (!is_missing) chats.push_back(chat::record_of(record, records.place(number)));
  });
  for (const chat::Chat& chat : chat_template.apply(chats)) {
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
