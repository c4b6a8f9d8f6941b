#pragma once

#include <string_view>

#include "io/file/atomic_output.h"

namespace cinch::io {

// Whether the first 4 KiB of a file hold `mark`, which cinch puts in the files of one purpose and in no others.
bool has_mark(const fs::path& file, std::string_view mark);

// Refuses an output file unless it is new, is empty or has the mark. `flag` is what the user named it with.
void check_replaceable(std::string_view flag, const fs::path& file, std::string_view mark);

}  // namespace cinch::io
