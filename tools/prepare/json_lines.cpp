#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/text.h"
#include "core/utf8.h"
#include "tools/prepare/documents.h"
#include "tools/prepare/json_scanner.h"

namespace cinch::io::corpus {
namespace {

constexpr size_t kMostNamedKeys = 12;
constexpr size_t kLongestHeldText = 16 << 20;
constexpr size_t kPieceBytes = 1 << 16;

// One line's object.
class Record {
 public:
  Record(TextInput& input, JsonScanner& scanner, const Fields& fields, Batcher& documents)
      : input_(input), scanner_(scanner), fields_(fields), documents_(documents) {}

  void read() {
    scanner_.read_object([&](std::string_view key) { read_value(key); });
    if (scanner_.next() != '\n' && scanner_.next() != JsonScanner::kEnd) scanner_.fail("the end of the line");
    if (!has_text_) refuse_without(fields_.text, "--field");
    if (lacks_prompt()) refuse_without(fields_.prompt, "--prompt-field");
    for (std::string_view rest = held_; !rest.empty();) {
      const size_t bytes = rest.size() > kPieceBytes ? character_start(rest, kPieceBytes) : rest.size();
      documents_.append(rest.substr(0, bytes));
      rest.remove_prefix(bytes);
    }
  }

 private:
  bool lacks_prompt() const { return !fields_.prompt.empty() && !has_prompt_; }

  void read_value(std::string_view key) {
    const bool is_prompt = !fields_.prompt.empty() && key == fields_.prompt;
    if (!is_prompt && key != fields_.text) {
      if (other_keys_.size() < kMostNamedKeys) other_keys_.emplace_back(key);
      return scanner_.skip_value();
    }
    if (std::exchange(is_prompt ? has_prompt_ : has_text_, true)) {
      input_.fail(fmt::format("the field \"{}\" is there twice; mend or remove the line", printable(key)));
    }
    if (scanner_.next() != '"') scanner_.fail(fmt::format("a string for the field \"{}\"", printable(key)));
    if (!lacks_prompt())
      return scanner_.read_string([&](std::string_view text) { documents_.append(text, !is_prompt); });
    scanner_.read_string([&](std::string_view text) {
      held_ += text;
      if (held_.size() <= kLongestHeldText) return;
      input_.fail(fmt::format("\"{}\" comes before the prompt, and so has a limit of 16 MiB; put the prompt first",
                              printable(key)));
    });
  }

  [[noreturn]] void refuse_without(const std::string& field, const char* flag) const {
    std::string others;
    for (const std::string& key : other_keys_) {
      others += fmt::format("{}\"{}\"", others.empty() ? ", but has " : ", ", printable(key));
    }
    const bool is_pair = fields_.prompt.empty() && std::count(other_keys_.begin(), other_keys_.end(), "prompt") > 0;
    input_.fail(fmt::format("the record has no field \"{}\"{}; name the right one with {}{}", printable(field), others,
                            flag, is_pair ? ", and a prompt to mask with --prompt-field" : ""));
  }

  TextInput& input_;
  JsonScanner& scanner_;
  const Fields& fields_;
  Batcher& documents_;
  bool has_text_ = false;
  bool has_prompt_ = false;
  std::string held_;  // Text that came before its prompt.
  std::vector<std::string> other_keys_;
};

}  // namespace

int64_t read_json_lines(TextInput& input, const Fields& fields, Batcher& documents) {
  int64_t empty = 0;
  JsonScanner scanner(input);
  for (int first = 0; (first = scanner.next()) != JsonScanner::kEnd;) {
    if (first == '\n') {
      input.skip(1);
    } else if (input.peek().starts_with("\xef\xbb\xbf")) {
      input.skip(3);  // The mark of a file that was appended to another.
    } else if (first == '[') {
      input.fail("this is a JSON array, not an object on each line; convert the file with `jq -c '.[]'`");
    } else if (first != '{') {
      input.fail("the line is not a JSON object; mend or remove it, or for plain text pass --format text");
    } else {
      Record(input, scanner, fields, documents).read();
      empty += documents.end_document() ? 0 : 1;
    }
  }
  return empty;
}

}  // namespace cinch::io::corpus
