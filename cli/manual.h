#pragma once

#include <CLI/CLI.hpp>
#include <span>
#include <string>
#include <vector>

// What is made from the commands' own declarations, and so cannot drift from them.
namespace cinch::cli {

// In roff.
std::string man_page(const CLI::App& app);

// What the last of `words`, which follow the program's name, may become. None leaves it to the shell's file names.
std::vector<std::string> completions(const CLI::App& app, std::span<const std::string> words);

}  // namespace cinch::cli
