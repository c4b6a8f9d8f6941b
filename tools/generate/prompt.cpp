#include "tools/generate/prompt.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/text_file.h"
#include "io/file/json_lines.h"

namespace cinch::tools {

std::string read_prompt(const std::string& file) {
  TextDecoder decoder{file == "-" ? "standard input" : file};
  std::string text = decoder.decode(read_small_file(file, 16 << 20, "too large for a prompt; give only its end"));
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

std::vector<std::string> read_prompts(const std::string& file) {
  std::vector<std::string> prompts;
  io::read_records(file == "-" ? "/dev/stdin" : file, [&](nlohmann::json& record, int64_t /*line*/) {
    if (!record["prompt"].is_string()) {
      throw InputError(R"(the record has no text "prompt"; write it as {{"prompt": "..."}})");
    }
    prompts.push_back(record["prompt"]);
  });
  return prompts;
}

}  // namespace cinch::tools
