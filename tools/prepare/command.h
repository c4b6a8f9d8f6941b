#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/text_file.h"
#include "io/tokenizer/tokenizer.h"

namespace cinch::tools::chat {
class ChatTemplate;
}

// `cinch data`. A request's fields are its flags, and a text that was not given is empty.
namespace cinch::tools::data {

enum class Format { Text, JsonLines, Parquet };
// A plain file is one document, or each of its lines is, or each run of lines between blank ones.
enum class Division { File, Line, Paragraph };

struct PrepareRequest {
  std::vector<std::string> files;
  std::string output;
  std::string tokenizer;
  std::string bos;
  std::string eos;
  std::optional<Format> format;  // By default, each file's name tells.
  std::string field;
  std::string prompt_field;  // Its text comes first, and holds no targets.
  Division documents = Division::File;
  double split = 0;             // The part of the documents to hold out, evenly spaced.
  std::optional<bool> is_wide;  // Whether ids are int32, and not uint16.
  int threads = 0;              // Zero for one on each CPU.
  InvalidUtf8 invalid = InvalidUtf8::Refuse;
  bool special_as_text = false;
  bool overwrite = false;
  bool json = false;
  std::shared_ptr<const chat::ChatTemplate> chats;  // No flag: it is there if the records are chats.

  bool has_prompts() const { return !prompt_field.empty(); }
  bool has_mask() const { return has_prompts() || chats; }
};

// The files count as one run of tokens.
struct InspectRequest {
  std::vector<std::string> files;
  std::string tokenizer;
  std::string eos;  // Counts the documents of files that have no index.
  std::string dtype;
  int64_t from = 0;
  std::optional<int64_t> count;
  bool decode = false;
  bool no_scan = false;
  bool json = false;
};

void prepare_command(PrepareRequest request);
// In the other tasks of a launch that were given the same command, until the one that runs it has no more for them.
void help_prepare_command(PrepareRequest request, const std::function<bool()>& has_ended);
void inspect_command(const InspectRequest& request);

// What --tokenizer and --eos mean to both.
io::Tokenizer tokenizer_named(const std::string& name);
std::optional<int32_t> eos_of(const std::string& word, const std::optional<io::Tokenizer>& tokenizer);

}  // namespace cinch::tools::data
