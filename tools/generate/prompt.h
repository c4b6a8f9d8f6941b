#pragma once

#include <string>
#include <vector>

// Every fault is an InputError. The file "-" is standard input.
namespace cinch::tools {

// A file's text, without the end of its last line.
std::string read_prompt(const std::string& file);

// The text `prompt` of each record of JSON Lines. There is at least one.
std::vector<std::string> read_prompts(const std::string& file);

}  // namespace cinch::tools
