#include "tools/chat/chat_template.h"

#include <map>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "io/tokenizer/spans.h"

namespace cinch::tools::chat {
namespace {

using Value = nlohmann::json;

constexpr std::string_view kRenderer =
#include "chat_renderer.inc"
    ;

// Those that a text can spell.
std::map<std::string, int32_t> special_tokens(const io::Tokenizer& tokenizer) {
  std::map<std::string, int32_t> tokens;
  for (int32_t id = 0; id < tokenizer.size(); ++id) {
    if (tokenizer.is_added(id) && tokenizer.is_special(id)) tokens[tokenizer.name_of(id)] = id;
  }
  return tokens;
}

Value setup_of(const io::Tokenizer& tokenizer) {
  Value setup{
      {"files", Value::object()}, {"tokens", Value::object()}, {"special", Value::array()}, {"stops", Value::array()}};
  for (const auto& [name, content] : tokenizer.files()) {
    const bool is_read =
        name.ends_with(".jinja") || name == "tokenizer_config.json" || name == "special_tokens_map.json";
    if (is_read) setup["files"][name] = content;
  }
  if (tokenizer.bos()) setup["tokens"]["bos_token"] = tokenizer.name_of(*tokenizer.bos());
  if (tokenizer.eos()) setup["tokens"]["eos_token"] = tokenizer.name_of(*tokenizer.eos());
  for (const auto& [name, id] : special_tokens(tokenizer)) setup["special"].push_back(name);
  std::vector<int32_t> stops(tokenizer.stops().begin(), tokenizer.stops().end());
  if (tokenizer.eos()) stops.push_back(*tokenizer.eos());
  for (const int32_t id : stops) {
    if (tokenizer.is_added(id)) setup["stops"].push_back(tokenizer.name_of(id));
  }
  return setup;
}

Chat chat_of(const Value& pieces, const io::Tokenizer& tokenizer) {
  Chat chat;
  std::vector<Range> targets;
  for (size_t i = 0; i < pieces.size(); ++i) {
    const int64_t begin = std::ssize(chat.text);
    chat.text += pieces[i].get_ref<const std::string&>();
    if (i % 2 == 1) targets.push_back({begin, std::ssize(chat.text)});
  }
  tokenizer.encode(chat.text, chat.ids);
  chat.targets = io::token_spans(tokenizer, chat.text, chat.ids, targets);
  return chat;
}

}  // namespace

Record record_of(const nlohmann::json& fields, std::string place, const std::string& messages) {
  std::string json = "{";
  for (const std::string& name : kFields) {
    const auto field = fields.find(name == kFields.front() ? messages : name);
    if (field == fields.end() || !field->is_string()) continue;
    json.append(json.size() > 1 ? ",\"" : "\"").append(name).append("\":").append(field->get_ref<const std::string&>());
  }
  return {json + "}", std::move(place)};
}

ChatTemplate::ChatTemplate(const io::Tokenizer& tokenizer, const std::string& name, Use use) : tokenizer_(tokenizer) {
  Value setup = setup_of(tokenizer);
  setup.update({{"name", name}, {"prompts", use == Use::Prompt}});
  setup_ = setup.dump(-1, ' ', false, Value::error_handler_t::replace) + "\n";
  std::string end;
  idle_.push_back(start(end));
  if (const auto special = special_tokens(tokenizer_); special.contains(end)) end_of_turn_ = special.at(end);
}

std::unique_ptr<Python> ChatTemplate::start(std::string& end_of_turn) const {
  auto python = std::make_unique<Python>(kRenderer);
  const Value reply = Value::parse(python->ask(setup_), nullptr, false);
  if (reply.contains("error")) throw InputError("{}", reply["error"].get<std::string>());
  if (!reply.is_array() || reply.empty()) {
    throw InputError("{} does not run chat templates; name an interpreter of Python 3.9 or newer in CINCH_PYTHON",
                     python->name());
  }
  if (reply[0].is_string()) end_of_turn = reply[0];
  return python;
}

std::vector<Chat> ChatTemplate::apply(std::span<const Record> records) const {
  std::unique_ptr<Python> python;
  if (const std::lock_guard lock(mutex_); !idle_.empty()) {
    python = std::move(idle_.back());
    idle_.pop_back();
  }
  if (std::string unused; !python) python = start(unused);
  std::string request;
  for (const Record& record : records) request.append(record.json).append("\n");
  const Value reply = Value::parse(python->ask(request + "\n"), nullptr, false);
  if (!reply.is_array())
    throw RunError("{} ended while it rendered chats; it may have run out of memory", python->name());
  {
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(python));
  }
  std::vector<Chat> chats;
  chats.reserve(records.size());
  for (size_t i = 0; i < records.size(); ++i) {
    const Value& result = reply.at(i);
    if (result.is_object()) throw InputError("{}: {}", records[i].place, result.at("error").get<std::string>());
    chats.push_back(chat_of(result, tokenizer_));
  }
  return chats;
}

}  // namespace cinch::tools::chat
