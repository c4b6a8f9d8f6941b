#pragma once

#include <functional>

#include "io/checkpoint/manifest.h"
#include "io/file/files.h"

namespace cinch::io {

inline constexpr const char* kVirtualFileName = "model.h5";

// Adds a file in which other programs see each tensor whole, as /STATE/TENSOR, and returns once it is on the disk. It
// only refers to the shards beside it. cinch never reads it: HDF5 verifies nothing there, and fills in what is missing.
// Tens of thousands of pieces take seconds, so for over 2,048 it gives up once `is_hurried` holds: it then leaves no
// file, and returns false.
bool write_virtual_file(
    const fs::path& folder, const Manifest& manifest, const std::function<bool()>& is_hurried = [] { return false; });

}  // namespace cinch::io
