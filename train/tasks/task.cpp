#include "train/tasks/task.h"

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/parse_number.h"
#include "core/random.h"
#include "core/settings.h"
#include "core/text.h"
#include "core/utf8.h"
#include "io/file/json_lines.h"

namespace cinch::train {
namespace {

using nlohmann::json;
using Texts = std::vector<std::string>;

constexpr int64_t kMostChoices = 1024;
constexpr int64_t kLetters = 26;

RecordTemplate template_of(const Settings& settings, const std::string& key, const SettingsNode* node) {
  if (node == nullptr || node->kind != SettingsNode::Kind::Scalar) {
    settings.refuse(key, "expected text in quotes, such as \"{{question}}\"");
  }
  try {
    return RecordTemplate(node->text);
  } catch (const InputError& error) {
    settings.refuse(key, error.what());
  }
}

TaskFormat plain_format(const json& first) {
  const bool has_choices = first.contains("choices");
  if (!first.contains("prompt") || (!has_choices && !first.contains("target"))) {
    throw InputError(
        "a record needs a prompt, and a target or choices and an answer, but this has {}; for other fields name a "
        "format, as in --task gsm8k=FILE or --task FORMAT.yaml=FILE. To score a corpus, tokenize it with `cinch data "
        "prepare`",
        field_names(first));
  }
  TaskFormat format{.prompt = RecordTemplate("{{prompt}}"), .delimiter = has_choices ? " " : ""};
  if (has_choices) {
    format.choices.emplace_back("{{choices}}");
    format.answer.emplace("{{answer}}");
  } else {
    format.target.emplace("{{target}}");
  }
  return format;
}

// As lm-evaluation-harness cleans HellaSwag: a title ends a sentence, and other marks in brackets go.
std::string without_wikihow_marks(std::string_view marked) {
  std::string text;
  size_t open = std::string::npos;
  for (const char letter : boost::replace_all_copy(std::string(strip(marked)), " [title]", ". ")) {
    if (letter == '[' && open == std::string::npos) open = text.size();
    text += letter;
    if (letter == ']' && open != std::string::npos) text.resize(open);
    if (letter == ']' || letter == '\n') open = std::string::npos;
  }
  return boost::replace_all_copy(text, "  ", " ");
}

Texts choices_in(const json& record, const TaskFormat& format) {
  Texts choices;
  for (const RecordTemplate& part : format.choices) {
    for (const std::string& text : part.texts(record)) {
      choices.push_back(format.wikihow ? without_wikihow_marks(text) : text);
    }
  }
  if (!format.choices.empty() && !Range{2, kMostChoices + 1}.contains(std::ssize(choices))) {
    throw InputError("the record has {}; give a list of 2 to {}", counted(std::ssize(choices), "choice"),
                     with_commas(kMostChoices));
  }
  return choices;
}

int64_t answer_in(const json& record, const TaskFormat& format, const Texts& choices) {
  const std::string answer = format.answer->text(record);
  const int64_t count = std::ssize(choices);
  const auto place_in = [&](const Texts& texts) { return std::ranges::find(texts, answer) - texts.begin(); };
  if (format.labels) {
    const Texts labels = format.labels->texts(record);
    if (labels.size() == choices.size() && place_in(labels) < count) return place_in(labels);
    throw InputError("the answer '{}' must be among the labels ({}), and those be one for each of the {}",
                     printable(answer), printable(join(labels, ", ")), counted(count, "choice"));
  }
  if (!format.answer->is_number(record) && place_in(choices) < count) return place_in(choices);
  int64_t index = parse_number<int64_t>(answer).value_or(-1);
  if (answer == "false" || answer == "true") index = answer == "true" ? 1 : 0;
  if (answer.size() == 1 && Range{'A', 'A' + kLetters}.contains(answer[0])) index = answer[0] - 'A';
  if (Range{0, count}.contains(index)) return index;
  throw InputError("the answer '{}' names none of the {}; give its number from 0, its letter from A, or its text",
                   printable(answer), counted(count, "choice"));
}

std::string lettered(const Texts& choices) {
  std::string lines;
  for (int64_t i = 0; i < std::ssize(choices); ++i) {
    lines += fmt::format("{}{}. {}", i > 0 ? "\n" : "", static_cast<char>('A' + i), choices[i]);
  }
  return lines;
}

Example example_of(json record, const TaskFormat& format, int64_t index, int64_t line) {
  const Texts choices = choices_in(record, format);
  Texts shown = choices;
  const Random order = Random(0, "choices").fork(index);
  for (int64_t i = 0; i < std::ssize(shown) && format.shuffle; ++i)
    shown[i] = choices[order.permuted(i, std::ssize(shown))];
  // Among more choices than there are letters, a prompt that wants the list does not find it.
  if (!shown.empty() && std::ssize(shown) <= kLetters) record["@choices"] = lettered(shown);

  Example example{.line = line, .prompt = format.prompt.text(record)};
  if (format.wikihow) example.prompt = without_wikihow_marks(example.prompt);
  if (format.target) {
    const std::string target = format.target->text(record);
    example.endings.push_back(target.starts_with(format.delimiter) ? target : format.delimiter + target);
    return example;
  }
  example.answer = answer_in(record, format, choices);
  for (const std::string& choice : choices) {
    example.endings.push_back(format.delimiter + choice);
    example.characters.push_back(count_characters(choice));
  }
  return example;
}

}  // namespace

TaskFormat TaskFormat::read(const SettingsNode& tree) {
  Settings settings(tree, {"prompt", "target", "choices", "answer", "labels", "delimiter", "shuffle", "wikihow"});
  const auto given = [&](const std::string& key) {
    return settings.has(key) ? std::optional(template_of(settings, key, tree.find(key))) : std::nullopt;
  };
  TaskFormat format{.prompt = template_of(settings, "prompt", tree.find("prompt")),
                    .target = given("target"),
                    .answer = given("answer"),
                    .labels = given("labels"),
                    .delimiter = settings.has("target") ? "" : " ",
                    .shuffle = settings.flag("shuffle", false),
                    .wikihow = settings.flag("wikihow", false)};
  if (settings.is_list("choices")) {
    for (const SettingsNode& item : tree.find("choices")->children) {
      format.choices.push_back(template_of(settings, "choices", &item));
    }
  } else if (settings.has("choices")) {
    format.choices.push_back(*given("choices"));
  }
  if (given("delimiter")) format.delimiter = tree.find("delimiter")->text;
  if (!format.target && (format.choices.empty() || !format.answer)) {
    throw InputError("{}: a format needs a `target`, or `choices` and an `answer`", tree.origin);
  }
  if (format.target && format.answer) settings.refuse("answer", "`target` is given too; keep one of them");
  if (format.labels && !format.answer) settings.refuse("labels", "has no effect without an `answer`; remove it");
  if (format.shuffle && !format.target) settings.refuse("shuffle", "is only for the choices shown before a `target`");
  return format;
}

void read_task(const std::filesystem::path& file, std::optional<TaskFormat> format, int64_t limit,
               const std::function<void(const Example&)>& visit) {
  int64_t index = 0;
  const auto add = [&](json& record, int64_t line) {
    if (!format) format = plain_format(record);
    visit(example_of(std::move(record), *format, index++, line));
  };
  io::read_records(file, add, limit > 0 ? limit : INT64_MAX);
}

}  // namespace cinch::train
