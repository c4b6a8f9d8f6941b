#pragma once

#include <functional>
#include <span>
#include <string>

#include "io/checkpoint/manifest.h"
#include "io/file/files.h"

namespace cinch::io {

// Reads these pieces of a checkpoint, a shard at a time, and compares their checksums. It calls `damaged` with the
// cause for each shard or piece that fails, and `done` after every piece.
void verify_pieces(const fs::path& checkpoint, std::span<const StoredBox> pieces,
                   const std::function<void(const std::string&)>& damaged,
                   const std::function<void(const StoredBox&)>& done);

}  // namespace cinch::io
