#pragma once

#include <string>

namespace cinch::launch {

// The UTF-8 text of a file, or for "-" of standard input, with no byte-order mark, with LF for CRLF, and without the
// end of its last line. Every fault is an InputError.
std::string read_prompt(const std::string& file);

}  // namespace cinch::launch
