#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/settings_tree.h"
#include "train/tasks/record_template.h"

// Evaluation tasks: files of JSON Lines, and the formats that turn their records into text. docs/reference/eval.md has
// the keys.
namespace cinch::train {

struct TaskFormat {
  RecordTemplate prompt;
  std::optional<RecordTemplate> target;  // With one, the choices serve only the prompt.
  std::vector<RecordTemplate> choices;
  std::optional<RecordTemplate> answer;
  std::optional<RecordTemplate> labels;
  std::string delimiter;
  bool shuffle = false;
  bool wikihow = false;

  static TaskFormat read(const SettingsNode& tree);
};

struct Example {
  int64_t line = 0;
  std::string prompt;
  std::vector<std::string> endings;  // The target, or each choice, after its delimiter.
  std::vector<int64_t> characters;   // Of each choice, without the delimiter.
  int64_t answer = 0;

  bool is_multiple_choice() const { return !characters.empty(); }
};

// Visits at least one example, and at most `limit`, unless that is zero. Without a format, records have a prompt, and
// either a target or choices and an answer. Any InputError, the visitor's too, is given the record's file and line.
void read_task(const std::filesystem::path& file, std::optional<TaskFormat> format, int64_t limit,
               const std::function<void(const Example&)>& visit);

}  // namespace cinch::train
