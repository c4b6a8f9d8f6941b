#pragma once

#include <cstdint>
#include <span>

#include "io/file/files.h"

namespace cinch::io {

// A file that is read in pieces. Unlike a mapped one, it takes no memory for what has been read. Failures are
// InputErrors.
class InputFile {
 public:
  // `bytes` is the size that the file had when its header was read.
  InputFile(fs::path path, int64_t bytes);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  void read(int64_t offset, std::span<std::byte> bytes) const;

 private:
  fs::path path_;
  int descriptor_;
};

}  // namespace cinch::io
