#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <variant>
#include <vector>
#include "launch/job_quoting.h"

// Templates of job scripts: bash, with {{placeholders}}.
namespace cinch::launch {

struct Placeholder {
  using Words = std::vector<std::string>;

  // A number, text that is quoted as one word, or words that are quoted one by one. Empty text means not given.
  std::variant<int64_t, std::string, Words> value;
  std::string flag;             // That a refusal blames.
  std::string separator = " ";  // Of words.
};

struct TemplateValues {
  Scheduler scheduler = Scheduler::Slurm;
  std::map<std::string, Placeholder> placeholders;
  std::vector<std::string> directives;  // For a line {{directives}}.
  std::filesystem::path library;        // For a line {{include NAME}}, if NAME is not beside the template.
};

// Quotes each value as its line demands, and drops a directive whose value is not given, as it does a line
// {{include NAME if PLACEHOLDER}}. Values are never searched for placeholders.
std::string fill_template(const std::filesystem::path& file, const TemplateValues& values);

}  // namespace cinch::launch
