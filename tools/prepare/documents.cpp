#include "tools/prepare/documents.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "core/text.h"
#include "core/utf8.h"
#include "io/data/token_formats.h"
#include "io/file/json_lines.h"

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

std::string_view text_in(const nlohmann::json& record, const std::string& field, const PrepareRequest& request) {
  const auto found = record.find(field);
  if (found != record.end() && found->is_string()) return found->get_ref<const std::string&>();
  if (found != record.end()) {
    throw InputError(R"(the field "{}" holds {}, not a string; mend or remove the line)", printable(field),
                     printable(found->dump()));
  }
  std::string others;
  for (const auto& item : record.items())
    others += fmt::format(R"({} "{}")", others.empty() ? ", but has" : ",", item.key());
  const bool is_pair = request.prompt_field.empty() && record.contains("prompt");
  throw InputError(R"(the record has no field "{}"{}; name the right one with {}{})", printable(field),
                   printable(others), field == request.field ? "--field" : "--prompt-field",
                   is_pair ? ", and a prompt to mask with --prompt-field" : "");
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

void add_records(io::Lines lines, const PrepareRequest& request, Batcher& documents) {
  io::RecordOptions wanted{{request.field}, request.invalid};
  if (request.has_prompts()) wanted.fields.push_back(request.prompt_field);
  io::parse_records(std::move(lines), wanted, [&](const nlohmann::json& record, int64_t /*line*/) {
    const std::string_view text = text_in(record, request.field, request);
    if (request.has_prompts()) add_field(text_in(record, request.prompt_field, request), false, documents);
    add_field(text, true, documents);
    documents.end_document(true);
  });
}

}  // namespace cinch::tools::data
