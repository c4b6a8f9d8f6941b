#include "tools/prepare/documents.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "core/parse_number.h"
#include "core/text.h"
#include "core/utf8.h"
#include "io/data/token_formats.h"
#include "tools/chat/chat_template.h"

namespace cinch::tools::data {
namespace {

// More white space than this counts as text.
constexpr size_t kLongestBlank = 1 << 16;
// A field is appended in pieces, so that a long one is cut into several batches.
constexpr size_t kPieceBytes = 1 << 16;

void add_lines(std::string block, io::TextInput& input, bool joins_lines, Batcher& documents) {
  std::string pending;  // White space, which belongs to the document only if its line has text.
  bool has_text = false;
  for (; !block.empty(); block = input.next_block()) {
    for (std::string_view rest = block; !rest.empty();) {
      const std::string_view part = take_line(rest);
      has_text = has_text || part.find_first_not_of(" \t") != std::string_view::npos || pending.size() > kLongestBlank;
      if (has_text) {
        documents.append(std::exchange(pending, {}));
        documents.append(part);
      } else {
        pending += part;
      }
      if (rest.empty() && !block.ends_with('\n')) break;
      pending = has_text && joins_lines ? "\n" : "";
      if (pending.empty()) documents.end_document();
      has_text = false;
    }
  }
}

// Where a field's name leads, as far as it does: through keys, which may hold dots themselves, and places in lists.
struct Found {
  const nlohmann::json& value;
  std::string_view rest;
};

Found follow(const nlohmann::json& value, std::string_view name) {
  if (const auto whole = value.find(name); whole != value.end()) return {*whole, ""};
  for (size_t dot = name.find('.'); dot < name.size() - 1; dot = name.find('.', dot + 1)) {
    if (const auto inner = value.find(name.substr(0, dot)); inner != value.end()) {
      return follow(*inner, name.substr(dot + 1));
    }
  }
  const std::string_view first = name.substr(0, name.find('.'));
  const size_t place = parse_number<size_t>(first).value_or(SIZE_MAX);
  if (!value.is_array() || place >= value.size()) return {value, name};
  const std::string_view rest = io::path_within(first, name);
  return rest.empty() ? Found{value[place], ""} : follow(value[place], rest);
}

[[noreturn]] void refuse_missing(const Found& found, const std::string& field, const PrepareRequest& request) {
  const std::string parent = field.substr(0, field.size() - found.rest.size());
  std::string others;
  for (const auto& item : found.value.items()) {
    if (found.value.is_structured())
      others += fmt::format(R"({} "{}{}")", others.empty() ? ", but has" : ",", parent, item.key());
  }
  const bool is_pair = request.prompt_field.empty() && found.value.contains("prompt");
  throw InputError(R"(the record has no field "{}"{}; name the right one with {}{})", printable(field),
                   printable(others), field == request.field ? "--field" : "--prompt-field",
                   is_pair ? ", and a prompt to mask with --prompt-field" : "");
}

// Nothing for Parquet's null, which is how a table says that a value is missing.
std::optional<std::string_view> text_in(const nlohmann::json& record, const std::string& field, Format format,
                                        const PrepareRequest& request) {
  const Found found = follow(record, field);
  if (found.value.is_null() && format == Format::Parquet) return std::nullopt;
  if (!found.rest.empty()) refuse_missing(found, field, request);
  if (found.value.is_string()) return found.value.get_ref<const std::string&>();
  throw InputError(R"(the field "{}" holds {}, not a string; {})", printable(field), printable(found.value.dump()),
                   found.value.is_structured() ? "dots lead into a field, as in meta.text or answers.0"
                   : format == Format::Parquet ? "name another column"
                                               : "mend or remove the line");
}

void add_field(std::string_view text, bool is_target, Batcher& documents) {
  for (size_t bytes = 0; !text.empty(); text.remove_prefix(bytes)) {
    bytes = text.size() > kPieceBytes ? character_start(text, kPieceBytes) : text.size();
    documents.append(text.substr(0, bytes), is_target);
  }
}

}  // namespace

void add_plain_text(const io::fs::path& path, io::TextInput& input, const PrepareRequest& request, Batcher& documents) {
  std::string block = input.next_block();
  if (!request.format && io::starts_like_json(block)) {
    throw InputError("{} starts like JSON Lines but is not named so; pass --format jsonl or --format text",
                     path.string());
  }
  if (!request.format && io::is_named_table(path)) {
    throw InputError("{} is a table; write its text as JSON Lines, or pass --format text to read it as it is",
                     path.string());
  }
  if (request.documents == Division::File) {
    for (; !block.empty(); block = input.next_block()) documents.append(block);
  } else {
    add_lines(std::move(block), input, request.documents == Division::Paragraph, documents);
  }
  documents.end_document();
}

io::RecordOptions fields_to_read(const PrepareRequest& request) {
  io::RecordOptions wanted{{request.field}, request.invalid};
  if (request.chats) {
    wanted.as_json = chat::kFields;
    wanted.as_json.front() = request.field;
  }
  if (request.has_prompts()) wanted.fields.push_back(request.prompt_field);
  return wanted;
}

void add_records(const io::RecordBatch& records, Format format, const PrepareRequest& request, Batcher& documents) {
  records.visit([&](const nlohmann::json& record, int64_t /*number*/) {
    const auto text = text_in(record, request.field, format, request);
    const auto prompt = request.has_prompts() ? text_in(record, request.prompt_field, format, request) : "";
    if (text && prompt) {
      add_field(*prompt, false, documents);
      add_field(*text, true, documents);
    }
    documents.end_document(true);
  });
}

}  // namespace cinch::tools::data
