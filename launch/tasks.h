#pragma once

#include <filesystem>
#include <string>

// Commands for one process, when a launcher has started several tasks.
namespace cinch::launch {

// The words after the program's name, each ended by a zero byte.
std::string command_line();

// Whether this task is to run its command: of those in a launch that were given the same one, only one is. `output` is
// what the command writes, or empty if it only prints. Tasks need not all call this, nor equally often.
bool is_own_work(const std::filesystem::path& output);

}  // namespace cinch::launch
