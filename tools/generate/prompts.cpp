#include "tools/generate/prompts.h"

#include <unistd.h>

#include "core/error.h"
#include "core/text_file.h"
#include "core/transformed.h"
#include "io/file/json.h"
#include "io/file/json_lines.h"
#include "tools/chat/chat_template.h"

namespace cinch::tools {
namespace {

// Without the end of its last line. The file "-" is standard input, here and below.
std::string read_prompt(const std::string& file) {
  TextDecoder decoder{file == "-" ? "standard input" : file};
  std::string text = decoder.decode(read_small_file(file, 16 << 20, "too large for a prompt; give only its end"));
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

// From JSON Lines. There is at least one.
std::vector<std::string> read_prompts(const std::string& file) {
  std::vector<std::string> prompts;
  io::read_records(file == "-" ? "/dev/stdin" : file, [&](nlohmann::json& record, int64_t /*line*/) {
    if (!record["prompt"].is_string()) {
      throw InputError(
          R"(the record has no text "prompt"; write it as {{"prompt": "..."}}, or for "messages" pass --chat)");
    }
    prompts.push_back(record["prompt"]);
  });
  return prompts;
}

std::vector<std::string> prompts_of(const GenerateRequest& request) {
  if (request.prompts) return read_prompts(*request.prompts);
  if (request.prompt) return {*request.prompt};
  return {request.prompt_file || isatty(STDIN_FILENO) == 0 ? read_prompt(request.prompt_file.value_or("-")) : ""};
}

// Without a prompt, the model starts a document, or else a line.
std::vector<int32_t> ids_of(const std::string& prompt, const io::TokenSpec& tokens) {
  std::vector<int32_t> ids = tokens.encode(prompt);
  if (ids.empty() && tokens.eos) return {*tokens.eos};
  if (ids.empty()) ids = tokens.encode("\n");
  if (ids.empty()) throw InputError("the tokenizer has no id to start from; give --prompt");
  return ids;
}

// A chat's messages, as JSON.
std::string messages_of(const std::string& prompt, const GenerateRequest& request) {
  io::Json messages = io::Json::array();
  if (request.system) messages.push_back({{"role", "system"}, {"content", *request.system}});
  messages.push_back({{"role", "user"}, {"content", prompt}});
  return messages.dump(-1, ' ', false, io::Json::error_handler_t::replace);
}

std::vector<chat::Record> chats_of(const GenerateRequest& request) {
  if (!request.prompts)
    return {chat::record_of({{"messages", messages_of(prompts_of(request)[0], request)}}, "the prompt")};
  const std::string file = *request.prompts == "-" ? "/dev/stdin" : *request.prompts;
  std::vector<chat::Record> records;
  const auto add = [&](nlohmann::json& record, int64_t line) {
    if (!record["messages"].is_null() && request.system) {
      throw InputError(R"(--system is for records with a "prompt"; put it among the "messages" of this one)");
    }
    if (record["messages"].is_null() && record["prompt"].is_string())
      record["messages"] = messages_of(record["prompt"], request);
    records.push_back(chat::record_of(record, fmt::format("{}, line {}", file, line)));
  };
  io::read_records(file, add, INT64_MAX, {.fields = {"prompt"}, .as_json = chat::kFields});
  return records;
}

}  // namespace

Prompts plain_prompts(const GenerateRequest& request, const io::TokenSpec& tokens) {
  Prompts prompts{prompts_of(request)};
  prompts.ids = transformed(prompts.texts, [&](const std::string& text) { return ids_of(text, tokens); });
  return prompts;
}

Prompts chat_prompts(const GenerateRequest& request, const io::TokenSpec& tokens) {
  const chat::ChatTemplate chat_template(tokens.tokenizer, request.tokenizer.empty() ? request.run : request.tokenizer,
                                         chat::ChatTemplate::Use::Prompt);
  const std::vector<chat::Record> records = chats_of(request);
  Prompts prompts{.end_of_turn = chat_template.end_of_turn()};
  for (chat::Chat& chat : chat_template.apply(records)) {
    if (chat.ids.empty())
      throw InputError("{}: the chat template writes nothing for it", records[prompts.ids.size()].place);
    prompts.texts.push_back(std::move(chat.text));
    prompts.ids.push_back(std::move(chat.ids));
  }
  return prompts;
}

}  // namespace cinch::tools
