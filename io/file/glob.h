#pragma once

#include <vector>

#include "io/file/files.h"

// Lists are sorted by the bytes of their paths, so every machine finds the same order.
namespace cinch::io {

bool is_link(const fs::path& path);

// Whether a name has `*`, `?` or `[`, and is not that of an existing file or folder.
bool is_pattern(const fs::path& name);

// The files that match, as in a shell: hidden ones only by a leading dot, and `**` for any depth of folders. A part
// that exists as it is written stands for itself.
std::vector<fs::path> glob(const fs::path& pattern);

// The token files that a name stands for, at least one. Of a folder's files or a pattern's matches, they are those
// named .npy or .bin; failing these, a folder's .txt files or all matches. Any other name is returned as it is.
std::vector<fs::path> find_token_files(const fs::path& name);

}  // namespace cinch::io
