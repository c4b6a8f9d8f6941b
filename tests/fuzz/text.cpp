#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/utf8.h"
#include "io/file/json_lines.h"
#include "io/tokenizer/spans.h"
#include "io/tokenizer/tokenizer.h"
#include "tests/fuzz/fuzz.h"
#include "tools/prepare/documents.h"
#include "train/tasks/task.h"

namespace cinch::fuzz {

// A text, a tokenizer.json or tiktoken file, and the file beside it. What is saved must give the same ids.
void tokenizer(std::string_view input) {
  const bool is_tiktoken = take_choice(input, 2) == 1;
  const std::string_view text = take_part(input);
  const std::filesystem::path path = write_file(is_tiktoken ? "ranks" : "tokenizer.json", take_part(input));
  if (!input.empty()) write_file(is_tiktoken ? "ranks.json" : "tokenizer_config.json", input);

  const io::Tokenizer found(path);
  std::vector<int32_t> ids;
  found.encode(text, ids);
  const auto is_known = [&](int32_t id) { return Range{0, found.size()}.contains(id); };
  ensure(std::all_of(ids.begin(), ids.end(), is_known) && is_known(found.eos().value_or(0)), "ids are below the size");
  found.decode(ids);
  const int64_t middle = static_cast<int64_t>(character_start(std::string(text), text.size() / 2));
  int64_t end = 0;
  for (const Range span :
       io::token_spans(found, text, ids, std::array{Range{0, middle}, Range{middle, std::ssize(text)}})) {
    ensure(!span.empty() && Range{end, std::ssize(ids)}.contains(span), "spans of tokens are in order, and apart");
    end = span.end;
  }

  const std::filesystem::path copy = scratch() / "saved";
  std::filesystem::create_directory(copy);
  found.save(copy);
  std::vector<int32_t> again;
  try {
    io::Tokenizer(copy).encode(text, again);
  } catch (const InputError& error) {
    throw RunError("a saved tokenizer is refused: {}", error.what());
  }
  ensure(again == ids, "a saved tokenizer gives the same ids");
}

// Text or JSON Lines, which may be compressed.
void corpus(std::string_view input) {
  using namespace tools::data;
  const int kind = take_choice(input, 6);
  const PrepareRequest request{.format = Format::Text,
                               .field = kind == 5 ? "id.5.a.b" : "text",
                               .prompt_field = kind == 4 ? "prompt" : "",
                               .documents = static_cast<Division>(kind % 3),
                               .invalid = take_choice(input, 2) == 1 ? InvalidUtf8::Replace : InvalidUtf8::Refuse};
  const std::filesystem::path path = write_file("corpus", input);
  io::TextInput text({path, request.invalid});
  int64_t bytes = 0;
  Batcher documents({}, [&](const TextBatch& batch) {
    const auto by_end = [](const TextBatch::Part& a, const TextBatch::Part& b) { return a.end < b.end; };
    ensure(std::is_sorted(batch.parts.begin(), batch.parts.end(), by_end) &&
               (batch.parts.empty() || batch.parts.back().end == batch.text.size()),
           "the parts of a batch cover it in order");
    // A small file may inflate to a hundred megabytes, which only slows the search.
    if ((bytes += std::ssize(batch.text)) > 1 << 20) throw InputError("enough");
  });
  if (kind < 3) {
    add_plain_text(path, text, request, documents);
  } else {
    io::RecordOptions fields = fields_to_read(request);
    fields.as_json.emplace_back("messages");
    while (std::optional<io::Lines> lines = text.next_lines(0)) {
      const auto parse = [&](const io::VisitRecord& visit) { io::parse_records(*std::move(lines), fields, visit); };
      add_records({path, "line", 0, parse}, Format::JsonLines, request, documents);
    }
  }
  documents.flush();
}

// Records, and perhaps their format.
void task(std::string_view input) {
  if (input.find("\xb5\x2f\xfd") != std::string_view::npos) return;  // zstd's window is left to corpus().
  const std::filesystem::path file = write_file("task.jsonl", take_part(input));
  std::optional<train::TaskFormat> format;
  if (!input.empty()) format = train::TaskFormat::read(parse_settings(std::string(input), "format.yaml"));
  train::read_task(file, format, 64, [](const train::Example& example) {
    ensure(Range{0, std::ssize(example.endings)}.contains(example.answer), "the answer is one of the endings");
    ensure(example.endings.size() == (example.is_multiple_choice() ? example.characters.size() : 1),
           "an example has one target, or a length for each choice");
  });
}

}  // namespace cinch::fuzz
