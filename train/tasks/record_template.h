#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace cinch::train {

// Text with fields of a JSON record in it: "Question: {{question | strip}}\n{{choices.text[0]}}". What a field holds is
// never expanded again. Every fault is an InputError, which names neither file nor line.
class RecordTemplate {
 public:
  explicit RecordTemplate(std::string_view text);

  std::string text(const nlohmann::json& record) const;
  // The items, if the template is one field that holds a list, and otherwise text() alone.
  std::vector<std::string> texts(const nlohmann::json& record) const;
  // Whether its text can only be a number: it has no field, or is one that holds a number, true or false.
  bool is_number(const nlohmann::json& record) const;

 private:
  struct Field {
    std::string before;  // The text that leads up to it.
    std::string path;
    std::string (*filter)(std::string_view) = nullptr;

    std::string text_of(const nlohmann::json& value) const;
  };

  const nlohmann::json* only_field(const nlohmann::json& record) const;

  std::vector<Field> fields_;
  std::string end_;
};

// As Python's str.strip and str.rstrip.
std::string_view strip(std::string_view text);
std::string_view strip_right(std::string_view text);

// "a, b, c", for a message.
std::string field_names(const nlohmann::json& record);

}  // namespace cinch::train
