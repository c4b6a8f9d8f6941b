#pragma once

#include <string_view>

// How a command writes its result.
namespace cinch {

// To standard output, at once. A failure is a RunError, "cannot write `what`: ...".
void print(std::string_view text, std::string_view what);

// From here on, a closed log or a limit on file sizes fails a write, rather than kill the process.
void let_writes_fail();

}  // namespace cinch
