#pragma once

#include <memory>
#include <mutex>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/box.h"
#include "io/tokenizer/tokenizer.h"
#include "tools/chat/python.h"

namespace cinch::tools::chat {

// The fields of a record that a template reads.
inline const std::vector<std::string> kFields{"messages", "tools", "chat_template_kwargs"};

struct Record {
  std::string json;   // One object, on one line.
  std::string place;  // Starts a message about it.
};

// From those of kFields that a record has, each as a string of its JSON text. The first may have another name.
Record record_of(const nlohmann::json& fields, std::string place, const std::string& messages = "messages");

struct Chat {
  std::string text;
  std::vector<int32_t> ids;    // Those of apply_chat_template: no token is added.
  std::vector<Range> targets;  // Among the ids, in order.
};

// A tokenizer's chat template, which render.py applies with Jinja2. Each thread that calls it at once gets a Python.
class ChatTemplate {
 public:
  // For training, the assistant's turns are targets, and a chat without one comes empty. A prompt has no targets, and
  // ends with the start of the assistant's next turn.
  enum class Use { Training, Prompt };

  // `name` is the tokenizer's, for messages.
  ChatTemplate(const io::Tokenizer& tokenizer, const std::string& name, Use use);

  // The token with which the template ends the assistant's last turn, if any.
  std::optional<int32_t> end_of_turn() const { return end_of_turn_; }
  std::vector<Chat> apply(std::span<const Record> records) const;

 private:
  // Gives the spelling of end_of_turn() too.
  std::unique_ptr<Python> start(std::string& end_of_turn) const;

  io::Tokenizer tokenizer_;
  std::string setup_;
  std::optional<int32_t> end_of_turn_;
  mutable std::mutex mutex_;
  mutable std::vector<std::unique_ptr<Python>> idle_;
};

}  // namespace cinch::tools::chat
